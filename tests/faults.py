"""Passing faults at random, for either kind of `SimulatedNetwork`."""

from collections import Counter, defaultdict

from flower_ppfl.core.protocol import messages as m
from tests.network import request_in, result_in

TO_REQUESTS = ["lose request", "damage request", "double", "replay", "lose secrets", "lose all"]
TO_REPLIES = ["lose reply", "damage reply", "late", "very late", "restart", "reconnect"]


def damaged(packet, generator):
    """Cut one part of a packet short, or flip one of its bits."""
    parts = {"head": packet.head, **{name: body for name, body in packet.bodies.items() if body}}
    name = generator.choice(list(parts))
    part = bytearray(parts[name])
    position = generator.randrange(len(part))
    if generator.random() < 0.5:
        del part[position:]
    else:
        part[position] ^= 1 << generator.randrange(8)
    parts[name] = bytes(part)
    return m.Packet(parts.pop("head"), parts)


class Faults:
    """A mixin. The network's class adds `with_packet`, `lose_secrets` and `lose_folder`."""

    def __init__(self, *args, generator, rate):
        super().__init__(*args)
        self.generator, self.rate = generator, rate
        self.seen = Counter()
        self.answered = defaultdict(set)
        """The questions that blinders answered, by session, round and phase."""
        self._earlier = defaultdict(list)

    def requests(self, node, message):
        self._earlier[node].append(self.with_packet(message, self.packet_in(message)))
        match self._draw(TO_REQUESTS):
            case "lose request":
                return []
            case "damage request":
                return [self._damaged(message)]
            case "double":
                return [message, message]
            case "replay":
                return [self.generator.choice(self._earlier[node]), message]
            case "lose secrets":
                self.lose_secrets(node)
            case "lose all":
                self.lose_folder(node)
        return [message]

    def replies(self, node, request, reply):
        self._note_answers(self.packet_in(request), self.packet_in(reply))
        match fault := self._draw(TO_REPLIES):
            case "restart" | "reconnect":
                node.stop(self.generator.choice([0, 60]))
                back = node.restart if fault == "restart" else node.start
                self.after(self.generator.uniform(0, 30), back)
                return []
            case "lose reply":
                return []
            case "damage reply":
                return [(0, self._damaged(reply))]
        return [({"late": 30, "very late": 200}.get(fault, 0) * self.generator.random(), reply)]

    def _draw(self, kinds):
        if self.generator.random() >= self.rate / 2:
            return None
        self.seen[kind := self.generator.choice(kinds)] += 1
        return kind

    def _damaged(self, message):
        return self.with_packet(message, damaged(self.packet_in(message), self.generator))

    def _note_answers(self, request, reply):
        if isinstance(result := result_in(reply), m.Unblinded):
            questions = request_in(request).order.questions
            for question, answer in zip(questions, result.answers, strict=True):
                if isinstance(answer, m.Answer):
                    attempt = question.attempt
                    assert len(question.tickets) >= attempt.terms.min_cohort
                    self.answered[attempt.terms, attempt.round, attempt.phase].add(question)
