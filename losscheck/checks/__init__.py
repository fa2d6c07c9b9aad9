"""`check`: scenarios on models that losscheck supplies."""

from losscheck import moved

moved.install()
