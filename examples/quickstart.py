"""Train a loss of your own on real data: python examples/quickstart.py"""

import jax.numpy as jnp
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import jaxboost as jb


def loss(raw, y):
    """Underestimating a patient's disease progression costs three times as much as overestimating it."""
    return jnp.maximum(3 * (y - raw), raw - y)


X, y = load_diabetes(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
model = jb.fit(X_train, y_train, loss=loss)

print(model)
print(f"held-out loss of the best constant: {loss(model.start, y_test).mean():.1f}")
print(f"held-out loss of the model:         {loss(model.predict(X_test), y_test).mean():.1f}")
