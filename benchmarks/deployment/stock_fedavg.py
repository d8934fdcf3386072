"""A stock Flower app, as its tutorials write one: FedAvg, a ResNet-18, and one step per round."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torchvision.models import resnet18

client = ClientApp()
server = ServerApp()


def network() -> torch.nn.Module:
    model = resnet18(num_classes=10)
    model.conv1 = torch.nn.Conv2d(1, 64, 3, padding=1, bias=False)
    model.maxpool = torch.nn.Identity()
    assert isinstance(model, torch.nn.Module)
    return model


@client.train()
def train(message: Message, context: Context) -> Message:
    model = network()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    optimiser = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4)
    loss = torch.nn.functional.cross_entropy(
        model(torch.rand(30, 1, 8, 8)), torch.randint(10, (30,))
    )
    loss.backward()
    optimiser.step()
    metrics = MetricRecord({"loss": loss.item(), "num-examples": 30})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    FedAvg(fraction_evaluate=0, min_train_nodes=3, min_available_nodes=3).start(
        grid,
        ArrayRecord(network().state_dict()),
        num_rounds=int(context.run_config["rounds"]),
        evaluate_fn=lambda number, _: print(f"train round {number}/", flush=True),
    )
