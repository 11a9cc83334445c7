"""Classify texts with a convolutional network. No size has to be given."""

from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from toy_language import reviews

from skestim import TokenEncoder, TorchClassifier, nn

texts, verdicts = reviews(600)
model = make_pipeline(TokenEncoder(), TorchClassifier(nn.TextCNN, random_state=0))

print(f"Accuracy: {cross_val_score(model, texts, verdicts, cv=3).mean():.3f}")
print(model.fit(texts, verdicts).predict(["The plot was not dull.", "The acting was dull."]))
