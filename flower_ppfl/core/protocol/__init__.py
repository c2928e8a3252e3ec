"""The protocol between the server and the nodes. It has no I/O and no Flower.

Theory of operation
-------------------
The nodes share one Paillier private key, and the server has only the public half. Encryption hides
the model from the server, but any key holder could open an upload. So each node also adds blinding
factors, which it derives from a secret that each blinder gave it.

A round has two trips. The server sends the global model, and adds the uploads that come back. It
then asks the blinders for the sum of their factors over the cohort, and subtracts that. A blinder
answers once for each round, so no two sums differ by one node. What is left is the encrypted sum,
which the nodes decrypt and check when it comes to them as the next global model.

Until a blinder is asked, the server may have the same updates sent again under a new attempt. That
mends values that did not fit their lanes, a lost blinder, and a member that has to go.

`server.session.Session.play_round` plays a round, and `node.responder` is a node's one entry.

Glossary
--------
training
    One key and its line of models. It may span several sessions.
session
    One call of ``start()`` or ``secure_sum``, under one set of *terms*. Its secrets end with it.
phase
    Training, evaluating or summing: one sum over the nodes.
attempt
    One try at a phase. Every factor, mask and MAC is bound to it.
update
    What a node's own function returned. An *upload* is an update, blinded and encrypted.
cohort
    The *members* whose uploads are unblinded together.
blinder
    A node that issues blinding secrets, and answers one *question* for each phase.
factor, mask
    A one-time random number that hides a Paillier plaintext; one that hides any other value.
ticket
    A member's word to the blinders, under a MAC for each.
grant
    The key or a blinding secret, sealed to one node and relayed by the server.
plan
    How an update's values fill the cipher's words. It is secret; its *sizing* is public.
aggregate
    The unblinded, still encrypted sum. It is the *candidate* until nodes have checked it.
count
    An integer metric that nodes upload for its plain sum. Any other has a weighted mean.
order, result
    What the server asks in a *request*, and what the node says in its *reply*.
trip
    One request to each of some nodes, and their replies.
attachment
    Bytes that the protocol carries for others and does not read.
"""
