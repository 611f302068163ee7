"""Finds the root cause in an exception or a log: `logs` tidies text, `scan` finds `signs` in it, `verdict` chooses."""

from memsafe._tools.explainer.explanation import Explanation, explain, explain_log

__all__ = ["Explanation", "explain", "explain_log"]
