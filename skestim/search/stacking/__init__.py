"""Make the steps of many fits as one step of a stacked model. Each fit keeps its own loop."""
