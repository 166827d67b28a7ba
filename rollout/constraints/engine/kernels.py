"""The compiled inner loops. Their callers, in tails.py and lexemes.py, explain the data.

A move is where a token leaves a lexeme's automaton, packed as `target << COUNT_BITS | characters`. A target below
the number of states is a state. Any other is that number plus the id of the suffix that is left of the token.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = tuple[Array, ...]

FAR = 1 << 29  # the distance of a dead end
COUNT_BITS = 30
COUNT_MASK = (1 << COUNT_BITS) - 1
_GOLDEN = 0x61C8864680B583EB  # 2**64 over the golden ratio squared, which scatters neighbouring moves


@njit(cache=True)
def branch(text: Array, positions: Array, byte: int) -> tuple[int, int, int]:
    """The range of the sorted strings that start with `byte`, split after those that have no more."""
    start = stop = 0
    for bound in (byte, byte + 1):
        start, high = stop, len(positions)
        while stop < high:
            middle = (stop + high) // 2
            if text[positions[middle]] < bound:
                stop = middle + 1
            else:
                high = middle
    middle = start
    while middle < stop and text[positions[middle] + 1] < 0:
        middle += 1
    return start, middle, stop


@njit(cache=True)
def common_prefixes(text: Array, positions: Array) -> tuple[Array, Array]:
    size = len(positions)
    shared, skip = np.zeros(size, np.int32), np.empty(size, np.int32)
    for i in range(1, size):
        a, b, length = positions[i - 1], positions[i], 0
        while text[a + length] >= 0 and text[a + length] == text[b + length]:
            length += 1
        shared[i] = length
    for i in range(size - 1, -1, -1):
        j = i + 1
        while j < size and shared[j] >= shared[i]:
            j = skip[j]
        skip[i] = j
    return shared, skip


@njit(cache=True, inline="always")
def _slot(slots: Array, moves: Array, move: int) -> int:
    """Where `move` stands or would stand in `slots`, a hash table of indices into `moves`."""
    wrap = len(slots) - 1
    slot = (move + (move >> COUNT_BITS)) * _GOLDEN >> 32 & wrap
    while slots[slot] >= 0 and moves[slots[slot]] != move:
        slot = (slot + 1) & wrap
    return slot


@njit(cache=True)
def _release(slots: Array, moves: Array, distinct: int) -> None:
    for group in range(distinct - 1, -1, -1):  # backwards, so that each is still found
        slots[_slot(slots, moves, moves[group])] = -1


@njit(cache=True, nogil=True)
def scan(
    text: Array, suffix_ids: Array, trie: Arrays, dfa: Arrays, start: int, summed: bool, space: Arrays
) -> tuple[int, int]:
    """Runs each string from state `start`, and writes a (label, group) record for each of its moves.

    Returns the numbers of records and of groups. `moves[group]` is the group's move. Its count is the sum of the
    `steps` of the states on the way, or if not `summed`, the last of them. `slots` is all -1 before and after.
    """
    positions, shared, skip = trie
    table, columns, accepting, continues, steps, follow = dfa
    labels, groups, moves, slots, path = space
    states, counts, accepted = path[0], path[1], path[2]  # by depth; `accepted` is the last accepting depth
    states[0], counts[0], accepted[0] = start, 0, 0
    i = depth = records = distinct = 0
    while i < len(positions):
        at, depth = positions[i], min(depth, shared[i])
        while text[at + depth] >= 0:
            state = table[states[depth], columns[text[at + depth]]]
            if state < 0:
                break
            depth += 1
            states[depth], counts[depth] = state, summed * counts[depth - 1] + steps[state]
            accepted[depth] = depth if accepting[state] else accepted[depth - 1]
        inside = text[at + depth] < 0 and continues[states[depth]]
        leave, found = accepted[depth], records
        while inside or leave:
            if inside:
                move, inside = np.int64(states[depth]) << COUNT_BITS | counts[depth], False
            else:
                move = np.int64(len(table) + suffix_ids[at + leave]) << COUNT_BITS | counts[leave]
                byte, leave = text[at + leave], accepted[leave - 1]
                if byte >= 0 and not follow[byte]:
                    continue
            slot = _slot(slots, moves, move)
            if slots[slot] < 0:
                slots[slot], moves[distinct] = distinct, move
                distinct += 1
            labels[records], groups[records] = i, slots[slot]
            records += 1
        i += 1
        if found == records and text[at + depth] >= 0:  # all strings with the same fatal prefix fail alike
            while i < len(positions) and shared[i] > depth:
                i = skip[i]
    _release(slots, moves, distinct)
    return records, distinct


@njit(cache=True, nogil=True)
def effects(text: Array, trie: Arrays, dfa: Arrays, origins: Array, space: Arrays) -> tuple[Array, Array]:
    """The automaton that runs from all `origins` at once, as far as the strings lead it: its states and its table.

    Such a state, an effect, holds for each origin the move that leads from it, or -1. Most strings share theirs.
    """
    positions, shared, skip = trie
    table, columns, _, _, steps, _ = dfa
    _, _, digests, slots, path = space
    unseen, route, size = -2, path[0], 1
    found, onward = np.empty((64, len(origins)), np.int64), np.full((64, table.shape[1]), unseen, np.int32)
    for j in range(len(origins)):
        found[0, j] = np.int64(origins[j]) << COUNT_BITS
    i = depth = route[0] = 0
    while i < len(positions):
        at, depth = positions[i], min(depth, shared[i])
        while text[at + depth] >= 0:
            effect, column = route[depth], columns[text[at + depth]]
            if onward[effect, column] == unseen:
                if size == len(found):
                    found = np.concatenate((found, found))
                    onward = np.concatenate((onward, np.full(onward.shape, unseen, np.int32)))
                onward[effect, column] = _follow(found, size, effect, table, column, steps, slots, digests)
                size += onward[effect, column] == size
            if onward[effect, column] < 0:
                break
            depth += 1
            route[depth] = onward[effect, column]
        i += 1
        while text[at + depth] >= 0 and i < len(positions) and shared[i] > depth:
            i = skip[i]
    _release(slots, digests, size - 1)
    return found[:size], onward[:size]


@njit(cache=True)
def _follow(
    found: Array, size: int, effect: int, table: Array, column: int, steps: Array, slots: Array, digests: Array
) -> int:
    """The effect after one more byte: -1, an earlier one, or the new `found[size]`. Effect e has `digests[e - 1]`."""
    digest, alive = 0, False
    for j in range(found.shape[1]):
        move = found[effect, j]
        state = table[move >> COUNT_BITS, column] if move >= 0 else -1
        found[size, j] = np.int64(state) << COUNT_BITS | (move & COUNT_MASK) + steps[state] if state >= 0 else -1
        digest, alive = digest * 1_000_003 + found[size, j], alive or state >= 0
    if not alive:
        return -1
    slot = _slot(slots, digests, digest)
    while slots[slot] >= 0:
        differences = 0
        for j in range(found.shape[1]):
            differences += found[size, j] != found[slots[slot] + 1, j]
        if not differences:
            return slots[slot] + 1
        digest += 1
        slot = _slot(slots, digests, digest)
    slots[slot], digests[size - 1] = size - 1, digest
    return size


@njit(cache=True, nogil=True)
def moves_from(effects: Array, joint: Array, dfa: Arrays, space: Arrays) -> Array:
    """One origin's distinct moves, from its part of each effect, and the joint moves, which count by their effect."""
    table, _, accepting, continues, _, _ = dfa
    _, _, moves, slots, _ = space
    distinct = 0
    for packed in joint:
        move, suffix = effects[packed & COUNT_MASK], (packed >> COUNT_BITS) - len(effects)
        if move >= 0 and (continues[move >> COUNT_BITS] if suffix < 0 else accepting[move >> COUNT_BITS]):
            if suffix >= 0:
                move = (len(table) + suffix) << COUNT_BITS | move & COUNT_MASK
            slot = _slot(slots, moves, move)
            if slots[slot] < 0:
                slots[slot], moves[distinct] = distinct, move
                distinct += 1
    _release(slots, moves, distinct)
    return moves[:distinct].copy()


@njit(cache=True, nogil=True)
def forward(graph: Arrays, exits: int, seeds: Array, seed_counts: Array, used: int, least: int, most: int) -> Array:
    """The fewest whole tokens before the one that leaves by each exit, where a first token led to the seeds.

    Counts are visited in rising order. From `least` on, a state is pursued only if it is cheaper than it was at
    every lower count, so the search ends long before a large `most`.
    """
    offsets, targets, counts, widest = graph
    size, window = len(offsets) - 1, widest[0] + 1
    costs, best = np.full((window, size), FAR, np.int32), np.full(size, FAR, np.int32)
    result = np.full(exits, FAR, np.int32)
    queue, queued = np.empty(size, np.int32), np.zeros(size, np.bool_)
    count = last = used
    for i in range(len(seeds)):
        costs[(used + seed_counts[i]) % window, seeds[i]] = 1
        last = max(last, used + seed_counts[i])
    while count <= min(last, most):
        row, head, waiting = costs[count % window], 0, 0
        for state in range(size):
            if row[state] < best[state]:
                queue[waiting], queued[state] = state, True
                waiting += 1
        while waiting:
            state, head, waiting = queue[head], (head + 1) % size, waiting - 1
            queued[state], cost = False, row[state]
            if count >= least:
                best[state] = cost
            for edge in range(offsets[state], offsets[state + 1]):
                target, reached = targets[edge], count + counts[edge]
                if target >= size:
                    if least <= reached <= most:
                        result[target - size] = min(result[target - size], cost)
                elif cost + 1 < min(best[target], costs[reached % window, target]):
                    costs[reached % window, target], last = cost + 1, max(last, reached)
                    if reached == count and not queued[target]:
                        queue[(head + waiting) % size], queued[target] = target, True
                        waiting += 1
        for state in range(size):
            row[state] = FAR
        count += 1
    return result


@njit(cache=True, inline="always")
def _cost(table: Array, rows: int, exits: Array, target: int, count: int, least: int, most: int) -> int:
    """The distance after a move. Row c is for count c below `least`, and row `least` for counts far from both
    bounds. The rows after it are for `most`, `most` - 1 and so on."""
    if count > most:
        return FAR
    if target >= table.shape[1]:
        return exits[target - table.shape[1]] if count >= least else FAR
    row = count if count < least else least + 1 + most - count
    return table[row if row < rows else least, target]


@njit(cache=True)
def _settle(graph: Arrays, table: Array, rows: int, exits: Array, row: int, count: int, least: int, most: int) -> None:
    offsets, targets, counts, _ = graph
    changed = True
    while changed:
        changed = False
        for state in range(table.shape[1] - 1, -1, -1):
            for edge in range(offsets[state], offsets[state + 1]):
                cost = 1 + _cost(table, rows, exits, targets[edge], count + counts[edge], least, most)
                if cost < table[row, state]:
                    table[row, state], changed = cost, True


@njit(cache=True, nogil=True)
def backward(graph: Arrays, exits: Array, least: int, most: int, unbounded: int) -> Array:
    """The distance from each count and state, given that after each exit. See `_cost` for the rows."""
    size, rows = len(graph[0]) - 1, least + 1
    table = np.full((rows + 8, size), FAR, np.int32)
    _settle(graph, table, rows, exits, least, least, least, unbounded)
    for count in range(most if most < unbounded else least - 1, least - 1, -1):
        if rows == len(table):
            table = np.concatenate((table, np.full((rows - least, size), FAR, np.int32)))
        rows += 1
        _settle(graph, table, rows, exits, rows - 1, count, least, most)
        differences = 0
        for state in range(size):
            differences += table[rows - 1, state] != table[least, state]
        if not differences:  # with this much room the bound no longer matters
            break
    for count in range(least - 1, -1, -1):
        _settle(graph, table, rows, exits, count, count, least, most)
    return table[:rows]


@njit(cache=True)
def move_costs(table: Array, exits: Array, targets: Array, counts: Array, used: int, least: int, most: int) -> Array:
    costs = np.empty(len(targets), np.int32)
    for i in range(len(targets)):
        costs[i] = _cost(table, len(table), exits, targets[i], used + counts[i], least, most)
    return costs


@njit(cache=True)
def exit_costs(states: int, exits: Array, targets: Array, counts: Array, used: int, least: int, most: int) -> Array:
    """As `move_costs`, with FAR for the moves that stay inside."""
    costs = np.full(len(targets), FAR, np.int32)
    for i in range(len(targets)):
        if targets[i] >= states and least <= used + counts[i] <= most:
            costs[i] = exits[targets[i] - states]
    return costs


@njit(cache=True)
def mark(marks: Array, ids: Array, stamp: int) -> bool:
    """Stamps the ids, and tells whether any of them lacked that stamp."""
    fresh = False
    for i in ids:
        fresh |= marks[i] != stamp
        marks[i] = stamp
    return fresh


@njit(cache=True)
def label_costs(labels: Array, groups: Array, group_costs: Array) -> Array:
    """The cost of each label from the first to the last: the lowest among its groups."""
    costs = np.full(labels[-1] + 1 - labels[0], FAR, np.int32)
    for i in range(len(labels)):
        costs[labels[i] - labels[0]] = min(costs[labels[i] - labels[0]], group_costs[groups[i]])
    return costs


@njit(cache=True)
def extremes(costs: Array) -> tuple[int, int]:
    """The lowest cost, and the highest below FAR."""
    best, worst = FAR, -1
    for cost in costs:
        if cost < FAR:
            best, worst = min(best, cost), max(worst, cost)
    return best, worst


@njit(cache=True)
def group_bits(words: int, token_ids: Array, labels: Array, groups: Array, wanted: Array) -> Array:
    bits = np.zeros(words, np.uint32)
    for i in range(len(labels)):
        token = token_ids[labels[i]]
        bits[token >> 5] |= np.uint32(wanted[groups[i]]) << np.uint32(token & 31)
    return bits


@njit(cache=True)
def write_bits(bits: Array, tokens: Array, value: bool) -> None:
    for token in tokens:
        bit = np.uint32(1 << (token & 31))
        bits[token >> 5] = bits[token >> 5] | bit if value else bits[token >> 5] & ~bit
