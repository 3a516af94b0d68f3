"""The constant that boosting starts from, and the loss's shape around it, found for any loss in any units.

`guess` looks far and wide, `descent` goes down from there, and `revision` mends a minimiser that trees could not learn
from. On large data all that uses a sample of the rows, and a last descent uses them all.
"""
