"""Tag each word of a sentence. Rows differ in length, and padding takes care of itself."""

from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from toy_language import tagged_sentences

from skestim import TokenEncoder, TorchClassifier, nn

X, X_test, y, y_test = train_test_split(*tagged_sentences(400), random_state=0)
tagger = TorchClassifier(nn.Recurrent, module_params={"bidirectional": True}, random_state=0)
model = make_pipeline(TokenEncoder(), tagger).fit(X, y)

print(f"Accuracy per word: {model.score(X_test, y_test):.3f}")
sentences = [["we", "watch", "the", "duck"], ["they", "duck"]]
for words, tags in zip(sentences, model.predict(sentences), strict=True):
    print(" ".join(f"{word}/{tag}" for word, tag in zip(words, tags, strict=True)))
