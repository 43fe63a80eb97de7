"""The first cell of every test notebook. SEED differs in each new kernel, as it does for a user who never seeds."""

import collections
import copy
import csv
import dataclasses
import hashlib
import itertools
import math
import multiprocessing
import os
import random
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, random_split

# Otherwise, from Python 3.14, no worker could take a dataset that a notebook defines.
if "fork" in multiprocessing.get_all_start_methods():
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_forkserver_preload(["torch"])
torch.set_num_threads(1)
torch.manual_seed(1234)
X = torch.randn(128, 8)
Y = (X[:, :3] + 0.3 * torch.randn(128, 3)).argmax(1)
train_set, val_set = TensorDataset(X[:96], Y[:96]), TensorDataset(X[96:], Y[96:])
SEED = int(os.environ.get("CASE_SEED", "0"))
torch.manual_seed(SEED)
np.random.seed(SEED)
random.seed(SEED)


def mlp(width=12):
    return nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 3))


def learn(net, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(net(x), y)
    loss.backward()
    tick()
    optimizer.step()
    return loss.item()


def digest(value):
    def flat(part):
        if hasattr(part, "state_dict"):
            return flat(part.state_dict())
        if isinstance(part, torch.Tensor | np.ndarray):
            return part.tolist()
        if isinstance(part, dict):
            return sorted((str(key), flat(item)) for key, item in part.items())
        if isinstance(part, list | tuple | collections.deque):
            return [flat(item) for item in part]
        return flat(vars(part)) if hasattr(part, "__dict__") else part

    return hashlib.sha256(repr(flat(value)).encode()).hexdigest()[:16]
