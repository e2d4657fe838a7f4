"""Writes a photograph in several forms, and timm's input and logits for it, into a folder.

The arguments are that folder, and the one with the published model.
"""

import shutil
import sys
from pathlib import Path

import timm
import torch
from matplotlib import cbook
from PIL import ExifTags, Image
from safetensors.torch import save_file

folder = Path(sys.argv[1])
shutil.copy(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False), folder / "photo.jpg")
photo = Image.open(folder / "photo.jpg")
wide = photo.crop((0, 40, 511, 340))
photo.save(folder / "photo.png")
wide.save(folder / "wide.png")

# As a camera that was held sideways saves it, under the wrong extension.
exif = Image.Exif()
exif[ExifTags.Base.Orientation] = 6
photo.rotate(90, expand=True).save(folder / "sideways.PNG", "JPEG", quality=98, exif=exif)

model = timm.create_model(f"local-dir:{sys.argv[2]}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
images = torch.stack([transform(photo), transform(wide)])
with torch.no_grad():
    save_file({"images": images, "logits": model(images)}, folder / "expected.safetensors")
