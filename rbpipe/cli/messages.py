"""Puts the cause of a failed set-up in a line or two."""

import re

import jsonargparse

_SETTING = re.compile(r'Parser key "([^"]+)"')
_WRAPPERS = ("Parser key ", "Does not validate against ", "Problem with given class_path ")
_IMPORT_ADVICE = "\nCheck its name, and install it or add its folder to PYTHONPATH."


def describe(error: BaseException) -> str:
    """jsonargparse lists every type that it tried at every level. The innermost cause suffices."""
    from_parsing = isinstance(error, jsonargparse.ArgumentError)
    if from_parsing and str(error).startswith("Unexpected config"):
        return "The config holds no settings. It needs the keys data, model and trainer."
    path: list[str] = []
    while str(error).startswith(_WRAPPERS) and error.__cause__ is not None:
        message, error = str(error), error.__cause__
        if (setting := _SETTING.match(message)) and message != str(error):
            path.append(setting[1])
    cause = f"{error}{_IMPORT_ADVICE}" if "No module named" in str(error) else str(error)
    if not from_parsing:
        return f"{type(error).__name__}: {cause}\nSet RBPIPE_TRACEBACK=1 for the traceback."
    return f"{'.'.join(path)}: {cause}" if path else cause
