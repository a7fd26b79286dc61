"""LeNet on MNIST or Fashion-MNIST, written for LBANN. Either of these trains it on two ranks:

deuteron run examples/lbann_lenet.py --data-dir FOLDER --procs-per-node 2
deuteron run -n 2 examples/lbann_lenet.py --data-dir FOLDER
"""

import argparse

import lbann
import lbann.contrib.args
import lbann.contrib.launcher
import lbann.models

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data-dir", required=True, help="holds the four IDX files")
lbann.contrib.args.add_scheduler_arguments(parser, "lenet")
lbann.contrib.args.add_training_arguments(parser, default_minibatch_size=64, default_epochs=5)
lbann.contrib.args.add_optimizer_arguments(parser)
args = parser.parse_args()

images, labels = lbann.Input(data_field="samples"), lbann.Input(data_field="labels")
probabilities = lbann.Softmax(lbann.models.LeNet(10)(images))
accuracy = lbann.CategoricalAccuracy(probabilities, labels)
model = lbann.Model(
    args.num_epochs,
    layers=lbann.traverse_layer_graph([images, labels]),
    objective_function=lbann.CrossEntropy(probabilities, labels),
    metrics=[lbann.Metric(accuracy, name="accuracy", unit="%")],
    callbacks=[lbann.CallbackPrint(), lbann.CallbackTimer()],
)

data = lbann.reader_pb2.DataReader()
for role, prefix in (("train", "train"), ("test", "t10k")):
    reader = data.reader.add(name="mnist", role=role, shuffle=True, data_filedir=args.data_dir)
    reader.data_filename = f"{prefix}-images-idx3-ubyte"
    reader.label_filename = f"{prefix}-labels-idx1-ubyte"
    reader.fraction_of_data_to_use = 1.0
    reader.transforms.add().scale.scale = 1 / 255
data.reader[0].validation_fraction = 0.1

lbann.contrib.launcher.run(
    lbann.Trainer(mini_batch_size=args.mini_batch_size),
    model,
    data,
    lbann.contrib.args.create_optimizer(args),
    job_name=args.job_name,
    **lbann.contrib.args.get_scheduler_kwargs(args),
)
