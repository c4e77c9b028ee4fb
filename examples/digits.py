"""Train a small network to read handwritten digits.

The data ships with scikit-learn: 1,797 images of 8 by 8 pixels, from the set "Optical Recognition
of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998).
"""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from ranvier import data, nn, optim, train

pixels, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(
    pixels / 16, labels, test_size=0.25, stratify=labels, random_state=0
)

model = (
    nn.Input("pixels")
    >> nn.Dense(256, activation="relu")
    >> nn.Dropout(0.3)
    >> nn.Dense(10, activation="softmax")
)
loop = train.trainer(model, "categorical_cross_entropy", optim.adam(3e-3)).metric("accuracy")
state = loop.run(data.batches((x_train, y_train), 32, shuffle=True), epochs=30)

predicted = model.predict(state.weights, x_test).argmax(axis=-1)
print(f"Accuracy on {len(y_test)} held-out digits: {(predicted == y_test).mean():.1%}")
