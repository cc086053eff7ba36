"""Which files in a checkpoint's folder are the model's own. The folder may also hold its owner's data and secrets."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from omni_jax.config import flattened, read_json
from omni_jax.weights.files import INDEX

_SETTINGS = re.compile(r"((generation|tokenizer|processor|(\w+_)?preprocessor|adapter)_)?config\.json")
_OTHERS = re.compile(
    rf"{re.escape(INDEX)}|chat_template\.(jinja|json)|(tokenizer|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|tokenizer\.model|merges\.txt|vocab\.txt|README\.md|(LICEN[CS]E|NOTICE)(\.(md|txt|pdf))?"
)
# transformers' names for remote code, and NVIDIA's for the parsers that vLLM takes as plug-ins.
_CODE = re.compile(
    r"(configuration|modeling|tokenization|feature_extraction|((image|video|audio)_)?processing)(_\w+)?\.py"
    r"|\w+_(reasoning|tool|toolcall)_parser\w*\.py"
)
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+(\.+)([\w.]*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)


def _mapped_code(settings: Path) -> Iterator[Path]:
    """auto_map names a class as MODULE.CLASS, or as REPOSITORY--MODULE.CLASS if its code lies elsewhere."""
    for key, classes in flattened(read_json(settings)).items():
        if "auto_map" in key.split("."):
            yield from (settings.parent / f"{name}.py" for name in re.findall(r'"(\w+)\.\w+"', json.dumps(classes)))


def _imported_code(file: Path) -> Iterator[Path]:
    """Found in the text. The code is never run."""
    for dots, module, names in _RELATIVE_IMPORT.findall(file.read_text("utf-8", errors="replace")):
        package = file.parents[min(len(dots), len(file.parents)) - 1].joinpath(*module.split("."))
        for path in (package, *(package / name for name in re.findall(r"\w+", names))):
            yield from (Path(f"{path}.py"), path.parent / "__init__.py")


def own_files(folder: Path) -> set[Path]:
    """All but the weights: settings, tokenizer, template, licence, model card, and remote code with what it imports.

    Links to files count, as the Hub's cache is made of them. Links to folders are not followed.
    """
    files = [path for path in folder.iterdir() if path.is_file()]
    settings = [file for file in files if _SETTINGS.fullmatch(file.name)]
    own = {*settings, *(file for file in files if _OTHERS.fullmatch(file.name))}
    own |= {file for file in folder.glob("additional_chat_templates/*.jinja") if not file.parent.is_symlink()}
    code = [file for file in files if _CODE.fullmatch(file.name)]
    code += [file for config in settings for file in _mapped_code(config)]
    while code:
        file = code.pop()
        is_inside = file.is_relative_to(folder) and file.parent.resolve() == folder.resolve() / file.parent.relative_to(
            folder
        )
        if is_inside and file.is_file() and file not in own:
            own.add(file)
            code += _imported_code(file)
    return own


def others(folder: Path, taken: set[Path]) -> list[str]:
    """The names of what lies beside `taken`. A folder that holds none of it is named once, as a whole."""
    names = []
    for path in sorted(set(folder.iterdir()) - taken):
        if any(file.is_relative_to(path) for file in taken):
            names += [f"{path.name}/{name}" for name in others(path, taken)]
        else:
            names.append(path.name + "/" * path.is_dir())
    return names
