"""TorchRL's and sb3-contrib's recurrent modules compute the same after `convert`."""

import copy

import pytest
import torch
from sb3_contrib import RecurrentPPO
from tensordict import TensorDict
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

import backsweep as bs
from tests.oracle import assert_matches, gradients, loop


@pytest.mark.parametrize("cls", [LSTMModule, GRUModule])
@pytest.mark.parametrize("whole_episodes", [True, False])
def test_torchrl_across_episode_boundaries(cls, whole_episodes, device):
    module = cls(input_size=2, hidden_size=3, num_layers=2, in_key="x", out_key="y")
    module = bs.convert(module.to(device, torch.float64))
    (layer,) = module.children()
    assert isinstance(layer, bs.nn.LSTM | bs.nn.GRU)
    x = torch.randn(3, 5, 2, dtype=torch.float64, device=device)
    starts = torch.zeros(3, 5, 1, dtype=torch.bool, device=device)
    starts[:, 0] = starts[0, 2] = starts[2, 4] = True
    data = TensorDict({"x": x, "is_init": starts}, [3, 5])
    with set_recurrent_mode(whole_episodes):
        if whole_episodes:
            actual = module(data)["y"]
        else:
            state, outputs = {}, []
            for step in data.unbind(1):
                step = module(step.clone().update(state))
                state = step["next"]
                outputs.append(step["y"])
            actual = torch.stack(outputs, 1)
    expected = loop(layer, x.transpose(0, 1), reset=starts[..., 0].t())[0].transpose(0, 1)
    assert_matches(actual, expected)
    assert_matches(*(gradients([each], layer.parameters()) for each in (actual, expected)))


@pytest.mark.cpu_only
def test_recurrent_ppo_trains_to_the_same_policy():
    def trained(swap):
        options = {"lstm_hidden_size": 8, "n_lstm_layers": 2, "net_arch": [8]}
        agent = RecurrentPPO(
            "MlpLstmPolicy",
            "CartPole-v1",
            n_steps=64,
            batch_size=32,
            n_epochs=2,
            policy_kwargs=options,
            seed=0,
            device="cpu",
        )
        start = copy.deepcopy(swap(agent.policy).state_dict())
        policy = agent.learn(128).policy
        return policy, {name: value - start[name] for name, value in policy.state_dict().items()}

    (_, expected), (policy, actual) = trained(bs.revert), trained(bs.convert)
    assert type(policy.lstm_actor) is bs.nn.LSTM
    assert expected["lstm_actor.weight_hh_l0"].abs().max() > 1e-5
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)
