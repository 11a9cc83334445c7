"""Fine-tune a pretrained Hugging Face encoder with LoRA, inside a grid search.

It needs the packages transformers and peft, and downloads a model of 90 MB.
"""

from peft import LoraConfig, get_peft_model
from sklearn.model_selection import GridSearchCV
from toy_language import reviews
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from skestim import TorchClassifier

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def encoder(n_outputs, rank=8):
    pretrained = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=n_outputs)
    return get_peft_model(pretrained, LoraConfig(task_type="SEQ_CLS", r=rank, lora_alpha=32))


tokenizer = AutoTokenizer.from_pretrained(NAME)
model = TorchClassifier(encoder, encode=tokenizer, lr=3e-3, max_epochs=5, random_state=0)
search = GridSearchCV(model, {"module__rank": [1, 8]}, cv=2).fit(*reviews(240))

for params, score in zip(*map(search.cv_results_.get, ["params", "mean_test_score"]), strict=True):
    print(f"{score:.3f} with {params}")
search.best_estimator_.module_.print_trainable_parameters()
print(f"Held-out accuracy: {search.score(*reviews(100, seed=1)):.3f}")
