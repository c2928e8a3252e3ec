"""The server's side of the protocol. Nodes trust none of it.

Start at `session.Session.play_round`. A round's state is in `rounds`, and the models are in
`training`. The steps of a round are `collector`, `unblinding` and `verdicts`. They share one
`context.Server`, whose `enrolment`, `directory` and `link` find and reach the nodes.
"""
