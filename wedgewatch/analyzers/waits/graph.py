"""A wait graph with all-of and any-of nodes. A node that was never added is free."""

from collections.abc import Hashable, Iterable, Iterator

from wedgewatch.analyzers.grouping import grouped

Node = Hashable


class WaitGraph:
    def __init__(self) -> None:
        self.targets: dict[Node, list[Node]] = {}
        self._any_one: set[Node] = set()

    def add(self, node: Node, targets: Iterable[Node], any_one: bool = False) -> None:
        if distinct := list(dict.fromkeys(targets)):
            self.targets[node] = distinct
            if any_one:
                self._any_one.add(node)

    def cycles(self) -> list[list[Node]]:
        """The sets of nodes that wait on each other for ever, without those that only wait behind them."""
        waiters = self._waiters()
        unmet = {node: 1 if node in self._any_one else len(targets) for node, targets in self.targets.items()}

        def release(nodes: list[Node]) -> None:
            for node in nodes:  # grows while it is walked
                for waiter in waiters.get(node, ()):
                    if waiter in unmet:
                        unmet[waiter] -= 1
                        if not unmet[waiter]:
                            del unmet[waiter]
                            nodes.append(waiter)

        release([node for node in waiters if node not in self.targets])
        found = []
        while unmet:
            # A knot that a cycle further on would untie is not a cycle of its own, so those go first.
            for component in list(self._components(list(unmet))):
                inside = set(component)
                if all(node in unmet for node in component) and all(
                    target in inside or target not in unmet
                    for node in component
                    for target in self.targets[node]
                ):
                    found.append(component)
                    for node in component:
                        del unmet[node]
                    release(list(component))
        return found

    def ends(self) -> list[Node]:
        """The nodes that are waited for, and that wait for nothing."""
        return [node for targets in self.targets.values() for node in targets if node not in self.targets]

    def reaching(self, ends: Iterable[Node]) -> set[Node]:
        """The nodes from which one of `ends` can be reached, with those."""
        backwards = WaitGraph()
        backwards.targets = self._waiters()
        return set(backwards.reachable(ends))

    def _waiters(self) -> dict[Node, list[Node]]:
        return grouped((target, node) for node, targets in self.targets.items() for target in targets)

    def reachable(self, starts: Iterable[Node]) -> list[Node]:
        seen = dict.fromkeys(starts)
        queue = list(seen)
        for node in queue:  # grows while it is walked
            for target in self.targets.get(node, ()):
                if target not in seen:
                    seen[target] = None
                    queue.append(target)
        return queue

    def _components(self, nodes: list[Node]) -> Iterator[list[Node]]:
        """Tarjan's strongly connected components among `nodes`, each after all that it waits on."""
        unplaced = set(nodes)
        order: dict[Node, int] = {}
        low: dict[Node, int] = {}
        pending: list[Node] = []
        for root in nodes:
            path = [] if root in order else [(root, iter(self.targets[root]))]
            while path:
                node, onward = path[-1]
                if node not in order:
                    order[node] = low[node] = len(order)
                    pending.append(node)
                for target in onward:
                    if target in unplaced and target not in order:
                        path.append((target, iter(self.targets[target])))
                        break
                    if target in unplaced:
                        low[node] = min(low[node], order[target])
                else:
                    path.pop()
                    if path:
                        low[path[-1][0]] = min(low[path[-1][0]], low[node])
                    if low[node] == order[node]:
                        component = [pending.pop()]
                        while component[-1] != node:
                            component.append(pending.pop())
                        unplaced.difference_update(component)
                        yield component
