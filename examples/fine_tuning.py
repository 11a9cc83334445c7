"""Fine-tune a pretrained Hugging Face encoder, partly frozen, inside a grid search.

It needs the package transformers, and downloads a model of 90 MB.
"""

import torch
from sklearn.model_selection import GridSearchCV
from toy_language import reviews
from transformers import AutoModel, AutoTokenizer

from skestim import Inputs, TorchClassifier

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Classifier(torch.nn.Module):
    def __init__(self, n_outputs, encoder):
        super().__init__()
        self.encoder = encoder
        self.last = torch.nn.Linear(encoder.config.hidden_size, n_outputs)

    # The ids come padded per batch. A signature that names the mask gets it.
    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        mask = attention_mask[..., None]
        return self.last((states * mask).sum(dim=1) / mask.sum(dim=1))


tokenizer = AutoTokenizer.from_pretrained(NAME)
(texts, y), (test_texts, y_test) = reviews(240), reviews(100, seed=1)
X, X_test = (Inputs(input_ids=tokenizer(part)["input_ids"]) for part in (texts, test_texts))

model = TorchClassifier(
    Classifier,
    module_params={"encoder": AutoModel.from_pretrained(NAME)},  # Each fit works on a copy.
    lr=1e-2,
    param_groups={"encoder": {"lr": 2e-4}},
    max_epochs=4,
    random_state=0,
)
all_but_the_top_two_layers = ["encoder.embeddings", "encoder.encoder.layer.[0-3]"]
search = GridSearchCV(model, {"freeze": ["encoder", all_but_the_top_two_layers]}, cv=2).fit(X, y)

for params, score in zip(*map(search.cv_results_.get, ["params", "mean_test_score"]), strict=True):
    print(f"{score:.3f} with {params}")
print(f"Held-out accuracy: {search.score(X_test, y_test):.3f}")
