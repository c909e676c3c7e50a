"""Uses PyTorch and transformers as their users do, and prints all that it sees."""

import copy
import io
import sys
import warnings

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.ReLU(), nn.Linear(4, 2))

    def forward(self, x):
        return self.layers(x) * 2


class Wary(nn.Module):
    def forward(self, x):
        warnings.warn("mind the input", stacklevel=4)
        return x


def show(name, value):
    print(name, value.tolist() if isinstance(value, torch.Tensor) else value)


torch.manual_seed(0)
net, x = Net(), torch.randn(3, 4)
attributes = sorted(vars(net))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for batch in DataLoader(torch.randn(8, 4), batch_size=4, shuffle=True, num_workers=1):
    optimizer.zero_grad()
    (loss := net(batch).square().mean()).backward()
    optimizer.step()
    show("loss", loss)
show("answer", net.eval()(x))
show("attributes", sorted(vars(net)) == attributes)

twin = copy.deepcopy(net)
twin.load_state_dict({name: weight * 2 for name, weight in net.state_dict().items()})
show("copy", twin(x))
torch.save(net, file := io.BytesIO())
show("saved", (len(file.getvalue()), torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x).tolist()))

with net.layers[0].register_forward_hook(lambda module, inputs, output: output + 1):
    show("hook", net(x))
show("jacobian", torch.func.jacrev(net)(x[0]))
show("script", torch.jit.script(net)(x))
show("trace", torch.jit.trace(net, x)(x))
show("fx", torch.fx.symbolic_trace(net).code)
show("export", torch.export.export(net, (x,)).module()(x))
Wary()(x)
try:
    net(torch.ones(5))
except RuntimeError as error:
    show("error", error)

sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 32, "bos_token_id": 0, "eos_token_id": 0}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
prompt = torch.tensor([[1, 2, 3]])
show("generate", model.generate(prompt, max_new_tokens=4, do_sample=True, pad_token_id=0))
show("random", torch.rand(2))
sys.exit(7)
