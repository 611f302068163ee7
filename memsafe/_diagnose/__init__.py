"""Tools that say why: the guard checker, the explainer, the doctor and the monitor. Nothing here imports torch."""
