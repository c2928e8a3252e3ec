"""What stands in for the global model where the server cannot read it."""

from typing import NoReturn

from flwr.app import Array, ArrayRecord

from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.errors import EncryptedModelError

_REMEDY = (
    "The server cannot read the global model. Each node has saved it: call "
    'flower_ppfl.load_model() there. For the server to get it, pass reveal="final" (or '
    '"every-round") to BlindedPaillierStrategy.'
)


class _EncryptedArray(Array):
    def numpy(self) -> NoReturn:
        raise EncryptedModelError(_REMEDY)


class EncryptedModel(ArrayRecord):
    """It has the model's names, shapes and dtypes. Reading a value says what to do instead."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        for spec in layout.arrays:
            # A copy is a plain Array, whose error quotes this serialisation type.
            self[spec.name] = _EncryptedArray(spec.dtype, spec.shape, f"encrypted. {_REMEDY}", b"")

    def to_torch_state_dict(self, *, keep_input: bool = True) -> NoReturn:
        raise EncryptedModelError(_REMEDY)
