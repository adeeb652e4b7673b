"""An import-linter contract that lists, for each package, the packages that it may import."""

from importlinter import Contract, ContractCheck, fields, output


class Arrows(Contract):
    shared = fields.StringField()  # any package may import these
    arrows = fields.ListField(subfield=fields.StringField())  # PACKAGE -> OTHER OTHER

    def check(self, graph, verbose):
        lines = (line.partition("->") for line in self.arrows)
        allowed = {
            name.strip(): {*others.split(), *self.shared.split()} for name, _, others in lines
        }
        packages = {_package(module) for module in graph.find_children("probed")}
        problems = [f"{name} has no line" for name in packages - {"__main__", *allowed}]
        for module in sorted(graph.find_descendants("probed")):
            own = _package(module)
            for imported in sorted(graph.find_modules_directly_imported_by(module)):
                other = _package(imported) if imported.startswith("probed.") else own
                if own in allowed and other not in {own, *allowed[own]}:
                    problems.append(f"{module} imports {imported}")
        return ContractCheck(kept=not problems, metadata={"problems": problems})

    def render_broken_contract(self, check):
        for problem in check.metadata["problems"]:
            output.print_error(problem)


def _package(module):
    return module.split(".")[1]
