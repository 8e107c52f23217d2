"""diffusers: Stable Diffusion, each of whose models is on the device only while it is called."""

import json
import sys

import diffusers
import torch
import transformers

if sys.argv[1] == "make":
    torch.manual_seed(0)
    words = ["<|startoftext|>", "<|endoftext|>", "a</w>"]
    text = transformers.CLIPTextConfig(
        vocab_size=4096, hidden_size=128, intermediate_size=512, num_hidden_layers=2
    )
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(64,)),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer(
            vocab={word: at for at, word in enumerate(words)}, merges=[], model_max_length=8
        ),
        unet=diffusers.UNet2DConditionModel(
            8,
            block_out_channels=(32, 64),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=128,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained("diffusion")
    sys.exit()

pipeline = diffusers.DiffusionPipeline.from_pretrained("diffusion")
if sys.argv[1] == "cuda":
    pipeline.enable_model_cpu_offload()
else:  # That would copy each model to "cpu:0", which torch takes for another device.
    pipeline.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
for _ in sys.stdin:
    seeded = torch.Generator().manual_seed(0)
    images = pipeline("a", num_inference_steps=2, generator=seeded, output_type="np").images
    models = pipeline.text_encoder, pipeline.unet, pipeline.vae
    weights = sum(each.nbytes for model in models for each in model.parameters())
    print(json.dumps({"answer": images.tolist(), "weights": weights}), flush=True)
