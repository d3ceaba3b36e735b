"""Precision policies: which fidelity and number formats each module of a model gets.

Public. It imports neither torch nor Textual, and ttnn only when a ttnn object is asked for.
"""

from mpconsole.core.errors import InputError
from mpconsole.core.precision.exports.policy_file import load_policy, policy_names, save_policy
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.policy import Policy, Rule

__all__ = [
    "InputError",
    "Policy",
    "Precision",
    "Rule",
    "load_policy",
    "policy_names",
    "save_policy",
]
