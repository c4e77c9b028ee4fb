"""Find a rare outcome in a data frame, with class weights, AUC and early stopping.

The data ships with scikit-learn: 442 people with diabetes, from "Least Angle Regression" by Bradley
Efron, Trevor Hastie, Iain Johnstone and Robert Tibshirani (2004). The task is to find the one in
seven whose disease had advanced the most a year later.
"""

from functools import partial

import cyclopts
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from ranvier import data, nn, optim, train

model = (
    nn.Input("patient")
    >> nn.Dense(32, activation="relu")
    >> nn.Dropout(0.3)
    >> nn.Dense(1, activation="sigmoid")
)


def main(balance: bool = True) -> None:
    """Train until the validation loss stops falling, and measure on patients held out from both.

    Parameters
    ----------
    balance
        Weigh the two classes equally. Without it, most of the rare cases are missed.
    """
    frame = load_diabetes(as_frame=True, scaled=False).frame
    frame["severe"] = frame.pop("target") > 250
    features = frame.columns.drop("severe")
    training, rest = train_test_split(frame, test_size=0.5, stratify=frame.severe, random_state=0)
    validation, test = train_test_split(rest, test_size=0.5, stratify=rest.severe, random_state=0)
    mean, deviation = training[features].mean(), training[features].std()

    def batches(rows, shuffle=False):
        return data.batches(((rows[features] - mean) / deviation, rows.severe), 32, shuffle)

    class_weight = (1 / training.severe.value_counts(normalize=True)).to_dict() if balance else None
    loss = partial(nn.losses.binary_cross_entropy, class_weight=class_weight)
    loop = (
        train.trainer(model, loss, optim.adam(3e-3))
        .metric("auc")
        .validate(batches(validation))
        .early_stop("validation_loss", patience=5, restore_best=True)
    )
    state = loop.run(batches(training, shuffle=True), epochs=200)

    measure = train.evaluator(model).metric("auc").metric("recall").metric("precision")
    figures = measure.run(batches(test), state.weights, progress=False).metrics
    print(f"Epochs: {state.epoch}")
    for name, value in figures.items():
        print(f"Held-out {name}: {value:.3f}")


if __name__ == "__main__":
    cyclopts.run(main)
