"""Takes the user's classes to another process as they are now."""

import site
import sys
import sysconfig
import threading
import types

import cloudpickle

# Which modules cloudpickle takes by value is a setting of the whole process.
_lock = threading.Lock()


def dumps(makers: object) -> bytes:
    """An installed library goes by name. The user's own modules go by value, since their files may have been edited,
    and their globals set, since they were imported.
    """
    with _lock:
        registered = cloudpickle.list_registry_pickle_by_value()
        modules = [module for module in _own_modules() if module.__name__ not in registered]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(makers)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def _own_modules() -> list[types.ModuleType]:
    libraries = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    modules = []
    for name, module in list(sys.modules.items()):
        # Asking a lazy module for an attribute would load it.
        attributes = vars(module) if type(module) is types.ModuleType else {}
        file = str(attributes.get("__file__"))
        is_own = file.endswith(".py") and not file.startswith(libraries) and name.partition(".")[0] != "twinfer"
        if is_own and attributes["__name__"] == name:
            modules.append(module)
    return modules
