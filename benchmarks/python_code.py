"""Cells that hold plain Python beside their training, as real ones do."""

SETUP = """
import csv, json, math
numbers = list(range(1_000_000))
texts = [f"some words and the number {n}" for n in range(50_000)]
with open("rows.csv", "w") as file:
    file.write("a,b,c\\n" * 100_000)
X, Y = torch.randn(64, 64), torch.randint(10, [64])
model = nn.Sequential(nn.Linear(64, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Dropout(0.2), nn.Linear(48, 10))
opt, two_batches = torch.optim.SGD(model.parameters(), 0.01), DataLoader(TensorDataset(X, Y), 32, shuffle=True)
x, y = X[:32], Y[:32]

def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def records():
    for text in texts:
        yield json.loads(f'"{text}"')
"""
STEP = "opt.zero_grad(); loss = F.cross_entropy(model(x), y); loss.backward(); opt.step()"
TRAINING = f"for _ in range(2):\n    {STEP}"  # after the timed part, so that no other loop is taken for the training

CELLS = {
    "A recursive helper, 150,000 calls": "answer = fibonacci(24)",
    "Reading 100,000 CSV rows": "rows = []\nfor row in csv.reader(open('rows.csv')):\n    rows.append(row[0])",
    "A comprehension over a million items": "doubled = [2 * n + 1 for n in numbers]",
    "Counting the words of 50,000 texts": """counts = {}
for text in texts:
    for word in text.split():
        counts[word] = counts.get(word, 0) + 1""",
    "A loop over a generator": "lengths = []\nfor record in records():\n    lengths.append(len(record))",
    "The same, if the generator has a name": """lengths, stream = [], records()
for record in stream:
    lengths.append(len(record))""",
    "An inner loop of 500 passes in each of 300 steps": f"""for step in range(300):
    place = 0.0
    for t in range(500):
        place = max(-1.0, min(1.0, place + math.sin(t)))
    {STEP}""",
    **{
        f"{epochs:,} epochs of two steps, with a history": f"""history = []
for epoch in range({epochs}):
    for batch in range(2):
        {STEP}
    history.append(dict(epoch=epoch, loss=loss.item()))"""
        for epochs in (1000, 4000)
    },
    "1,000 such epochs, with a loader and a validation": f"""history = []
for epoch in range(1000):
    model.train()
    for x, y in two_batches:
        {STEP}
    model.eval()
    with torch.no_grad():
        history.append(F.cross_entropy(model(X), Y).item())""",
}
