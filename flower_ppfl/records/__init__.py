"""A factory's sensor records: reading them, noising them on the way in, and storing them.

`Collector` takes files and live readings into a node's store, as its `Factory` config says.
`load_dataset` gives them back as arrays, and `model_inputs` prepares fresh readings for a model.
"""

from flower_ppfl.records.collector import Collector
from flower_ppfl.records.dataset import Dataset, load_dataset, stored_inputs
from flower_ppfl.records.factory import Factory, load_factory, parse_factory
from flower_ppfl.records.features import FEATURES, window_features
from flower_ppfl.records.inputs import Inputs, model_inputs
from flower_ppfl.records.labels import Labelled, Voided, add_label, void_records
from flower_ppfl.records.overview import Group, overview
from flower_ppfl.records.reading.description import Description
from flower_ppfl.records.reading.files import read_file, read_whole
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.store import Record, Store, open_store
from flower_ppfl.records.summary import Summary

__all__ = [
    "FEATURES",
    "Collector",
    "Dataset",
    "Description",
    "Factory",
    "Group",
    "Inputs",
    "Labelled",
    "ReadOptions",
    "Readings",
    "Record",
    "Store",
    "Summary",
    "Voided",
    "add_label",
    "load_dataset",
    "load_factory",
    "model_inputs",
    "open_store",
    "overview",
    "parse_factory",
    "read_file",
    "read_whole",
    "stored_inputs",
    "void_records",
    "window_features",
]
