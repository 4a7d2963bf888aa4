"""Learn plant masks from the plant fraction of each image, and apply them to other images.

Give the path of a table with the columns image and plant_fraction to use it instead of simulated data.
"""

import sys

import plantppl as pp

data = pp.read_frames(sys.argv[1]) if len(sys.argv) > 1 else pp.simulate.rosette(plants=5, size=32)
training_count = data.sizes["frame"] * 4 // 5
training_data = data.isel(frame=slice(training_count))
test_data = data.isel(frame=slice(training_count, None)).drop_vars("plant_fraction")

model = pp.Segmentation(["background", "plant"], {"plant_fraction": pp.measures.Fraction("plant")})
result = model.fit(training_data, steps=200).predict(test_data)

print(pp.to_table(result).to_string(index=False))
pp.write_masks(result, "masks")
pp.plots.overlays(result, test_data).savefig("overlays.png")
