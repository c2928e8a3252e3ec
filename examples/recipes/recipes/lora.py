"""LoRA (Hu et al., 2021) on a language model. Only the adapters are federated."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

from flower_ppfl.clients import BlindedPaillierMod
from flower_ppfl.strategies import BlindedPaillierStrategy

NOTES = [
    ["Pump 1 ran hot, so we changed its bearing.", "Pump 2 leaked, so we changed its seal."],
    ["Pump 7 shook, so we aligned its shaft."],
    ["Pump 4 lost pressure, so we cleaned its filter.", "Pump 5 ran dry, so we primed it."],
]

client = ClientApp(mods=[BlindedPaillierMod()])
server = ServerApp()


def with_adapters(context: Context) -> torch.nn.Module:
    base = AutoModelForCausalLM.from_pretrained(context.run_config["base-model"])
    return get_peft_model(base, LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True))


@client.train()
def train(message: Message, context: Context) -> Message:
    model = with_adapters(context)
    set_peft_model_state_dict(model, message.content.array_records["arrays"].to_torch_state_dict())
    tokenizer = AutoTokenizer.from_pretrained(context.run_config["base-model"])
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    notes, loss_sum = NOTES[int(context.node_config["partition-id"])], 0.0
    for note in notes:
        tokens = tokenizer(note, return_tensors="pt").input_ids
        loss = model(input_ids=tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss_sum += loss.item()
    arrays = ArrayRecord(get_peft_model_state_dict(model))
    metrics = MetricRecord({"num-examples": len(notes), "loss": loss_sum / len(notes)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    initial = ArrayRecord(get_peft_model_state_dict(with_adapters(context)))
    strategy = BlindedPaillierStrategy(FedAvg(fraction_evaluate=0))
    strategy.start(grid, initial, int(context.run_config["num-rounds"]))
