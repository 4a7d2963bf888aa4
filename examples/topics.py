"""Find spectral topics, map lesions and follow the disease over days.

The optional argument is the path of a table with the columns cube, mask, labels (1 healthy, 2 lesion), leaf and
day. Without it, the example uses simulated leaves.
"""

import sys

import plantppl as pp

if len(sys.argv) > 1:
    cubes = pp.read_cubes(sys.argv[1])
else:
    cubes = [cube.assign_coords(mask=cube["labels"] > 0) for cube in pp.simulate.leaves()]
model = pp.SpectralTopics(label_names=["healthy", "lesion"]).fit(cubes)

progress = model.progress(cubes)
print(progress["diseased_share"].to_pandas().round(3))
print(progress[["audpc", "audpc_lower", "audpc_upper"]].to_dataframe().round(2))

pp.plots.topic_maps(model.predict(cubes[len(cubes) // 2 - 1])).savefig("topic-maps.png")
pp.plots.progress_curves(progress).savefig("progress-curves.png")
