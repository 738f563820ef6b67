"""A kind of contract for import-linter. pyproject.toml has the contracts."""

import sys

from importlinter import Contract, ContractCheck, fields, output


class StandardLibraryOnly(Contract):
    package = fields.StringField()

    def check(self, graph, verbose):
        own = graph.find_descendants(self.package) | {self.package}
        foreign = [
            f"{module} imports {imported}"
            for module in own
            for imported in graph.find_modules_directly_imported_by(module) - own
            if imported not in sys.stdlib_module_names
        ]
        return ContractCheck(kept=not foreign, metadata={"foreign": foreign})

    def render_broken_contract(self, check):
        for line in check.metadata["foreign"]:
            output.print_error(line)
