"""For MkDocs: writes the API reference, and renders mathematics as MathML, with no script."""

import html
import inspect
import re

from latex2mathml.converter import convert
from mkdocs.structure.files import File

import manopt

FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_files(files, config):
    lines = ["# API reference", "The operations of all manifolds are under `Manifold`."]
    modules = [manopt.manifolds, manopt, manopt.schedules, manopt.nn, manopt.optim, manopt.plot]
    modules += [
        manopt.losses,
        manopt.penalties,
        manopt.diagnostics,
        manopt.solvers,
        manopt.samplers,
    ]
    seen = set()
    for module in modules:
        names = [
            name
            for name in sorted(module.__all__, key=lambda name: (name != "Manifold", name.lower()))
            if getattr(module, name) not in seen and not inspect.ismodule(getattr(module, name))
        ]
        seen.update(getattr(module, name) for name in names)
        lines += [f"## `{module.__name__}`"] * bool(names)
        lines += [entry(module, name) for name in names]
    files.append(File.generated(config, "reference.md", content="\n\n".join(lines)))
    return files


def entry(module, name):
    """A class also shows the methods that it has from a private base."""
    value, text = getattr(module, name), f"::: {module.__name__}.{name}"
    if not inspect.isclass(value):
        return text
    shown = (manopt.Manifold, manopt.Stepper, manopt.Solver)
    private = [base for base in value.__mro__[1:] if base.__module__.startswith("manopt")]
    inherited = {
        method
        for base in private
        for method, function in vars(base).items()
        if not method.startswith("_")
        and inspect.isroutine(function)
        and not any(
            issubclass(value, other) and other is not value and hasattr(other, method)
            for other in shown
        )
    }
    return f"{text}\n    options:\n      inherited_members: {sorted(inherited)}"


def on_page_content(content, **_):
    def render(match):
        display = "inline" if match[1] == "span" else "block"
        return convert(html.unescape(match[2]), display=display)

    return FORMULA.sub(render, content)
