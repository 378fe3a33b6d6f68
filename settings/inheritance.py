"""Which options a resumed run inherits, and which changes it refuses. Their scopes decide."""

from typing import Any

from polytag.flags import OPTIONS
from polytag.settings.config import Config, make_config, with_tuples
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.options import Scope

_KEPT = {"augment"}  # Its default depends on the release, and a run goes on as it began.


def inherit(config: Config, earlier: dict[str, Any] | None) -> Config:
    """Options that this launch leaves unset keep their values in `earlier`, a run's description."""
    if earlier is None:
        return config
    stored, new = with_tuples(earlier["flags"]), config.explicit()
    fixed = {name for name, option in OPTIONS.items() if option.scope is Scope.FIXED}
    remembered = {name for name, option in OPTIONS.items() if option.scope is not Scope.LAUNCH}
    changed = [n for n in new if n in remembered and n in stored and new[n] != stored[n]]
    if refused := [f"--{n}={new[n]} (the run has {stored[n]!r})" for n in changed if n in fixed]:
        raise UserError(
            f"cannot resume {config.model_dir} with {', '.join(refused)}. Restore the flags, or "
            f"use a new --model_dir, with --pretrain_ckpt={config.model_dir} to keep the weights"
        )
    for name in changed:
        log.info("--%s changes from %s to %s", name, stored[name], new[name])
    for name, option in OPTIONS.items():
        if new.keys() & {name, option.instead_of}:  # A length in epochs replaces one in steps.
            remembered -= {name, option.instead_of}
    old = {name: stored[name] for name in fixed & stored.keys()} | earlier["given"]
    old |= {name: stored[name] for name in _KEPT & stored.keys()}
    if not old.get("class_num"):  # A user's own model has none.
        remembered.discard("class_num")
    return make_config({name: old[name] for name in remembered & old.keys()} | new)
