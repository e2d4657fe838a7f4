//! The kinds of move, each as typetorch, plain tch and the bare hardware do it.

use std::path::Path;

use anyhow::{Context, Result};
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_benches::shapes::Model;

const HOST: AnyDevice = AnyDevice::Cpu(0);
const GPU: AnyDevice = AnyDevice::Cuda(0);

#[derive(Clone, Copy)]
pub struct Work {
    name: &'static str,
    /// `None` for a checkpoint file.
    from: Option<AnyDevice>,
    route: &'static [AnyDevice],
    to_bf16: bool,
    copies: usize,
    parts: Parts,
}

/// Whether the model's one tensor is split over `SHARDS` devices, or joined from them.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Parts {
    Whole,
    Scatter,
    Gather,
}

const SHARDS: [AnyDevice; 4] = [HOST, AnyDevice::Cpu(1), AnyDevice::Cpu(2), AnyDevice::Cpu(3)];

impl Work {
    const COPY: Self = Self {
        name: "copy",
        from: Some(HOST),
        route: &[HOST],
        to_bf16: false,
        copies: 1,
        parts: Parts::Whole,
    };

    pub const ALL: [Self; 9] = [
        Self::COPY,
        Self { name: "cast to bf16", to_bf16: true, ..Self::COPY },
        Self { name: "replicate twice", copies: 2, ..Self::COPY },
        Self { name: "scatter over 4", parts: Parts::Scatter, ..Self::COPY },
        Self { name: "gather from 4", parts: Parts::Gather, ..Self::COPY },
        Self { name: "host to GPU", route: &[GPU], ..Self::COPY },
        Self { name: "GPU to host", from: Some(GPU), ..Self::COPY },
        Self { name: "host to GPU and back", route: &[GPU, HOST], ..Self::COPY },
        Self { name: "file to GPU", from: None, route: &[GPU], ..Self::COPY },
    ];

    pub fn name(self) -> &'static str {
        self.name
    }

    /// How many bytes it makes of a model of `bytes`.
    pub fn result_bytes(self, bytes: usize) -> usize {
        bytes * self.copies / if self.to_bf16 { 2 } else { 1 }
    }

    pub fn uses_gpu(self) -> bool {
        self.from == Some(GPU) || self.route.contains(&GPU)
    }

    pub fn is_possible(self) -> bool {
        !self.uses_gpu() || tch::Cuda::is_available()
    }

    fn wait(self) {
        if self.uses_gpu() {
            tch::Cuda::synchronize(0);
        }
    }

    /// As `peers/moves.py` reads it.
    pub fn request(self) -> String {
        let from = self.from.map_or("file".into(), |device| device.to_string());
        let route = self.route.iter().map(AnyDevice::to_string).collect::<Vec<_>>().join(",");
        format!(
            "{from} {route} {} {} {:?}",
            if self.to_bf16 { "bfloat16" } else { "float32" },
            self.copies,
            self.parts
        )
    }

    pub fn from_request(request: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|work| work.request() == request).context("no such work")
    }

    /// The same bytes as one copy into memory that is warm, and pinned if a GPU is at the other end.
    pub fn limit(self, bytes: usize) -> impl FnMut() {
        let buffer = |device: AnyDevice, kind| {
            let buffer = tch::Tensor::ones([bytes as i64 / 4], (kind, device.into()));
            if device == HOST && self.uses_gpu() {
                buffer.internal_pin_memory(tch::Device::Cuda(0))
            } else {
                buffer
            }
        };
        let mut stops = vec![buffer(self.from.unwrap_or(HOST), Kind::Float)];
        stops.extend(self.route.iter().map(|&device| {
            buffer(device, if self.to_bf16 { Kind::BFloat16 } else { Kind::Float })
        }));
        move || {
            for hop in (1..stops.len()).cycle().take(self.copies * self.route.len()) {
                let (earlier, later) = stops.split_at_mut(hop);
                later[0].copy_(&earlier[hop - 1]);
            }
            self.wait();
        }
    }
}

/// A model where some work starts from.
pub struct Source<'a> {
    work: Work,
    model: Model<AnyDevice>,
    /// The same tensors, as a tch user has them.
    tensors: Vec<tch::Tensor>,
    /// Its first tensor with no gradient, and to be gathered in shards.
    batch: Vec<Tensor>,
    file: &'a Path,
}

impl<'a> Source<'a> {
    pub fn new(work: Work, file: &'a Path) -> Result<Self> {
        let (stored, device) = (Checkpoint::open(file)?, work.from.unwrap_or(HOST));
        let like = |(_, shape): (_, &[usize])| Parameter::new(Tensor::zeros_sized(shape, device));
        let mut shapes = Vec::from_iter(stored.shapes());
        shapes.sort_by_key(|(key, _)| key.parse::<usize>().ok());
        let mut model: Model<AnyDevice> = shapes.into_iter().map(like).collect();
        stored.load(&mut model)?;
        let tensors = model.iter().map(|parameter| parameter.as_tch().shallow_clone()).collect();
        let shard = |(part, device): (&tch::Tensor, _)| {
            Ok(Tensor::<AnyShape>::from_tch(part.copy())?.into_device(device)?)
        };
        let batch = match work.parts {
            Parts::Gather => model[0]
                .detach()
                .as_tch()
                .chunk(4, 0)
                .iter()
                .zip(SHARDS)
                .map(shard)
                .collect::<Result<_>>()?,
            _ => vec![model[0].detach()],
        };
        Ok(Self { work, model, tensors, batch, file })
    }

    /// Models, or tensors.
    pub fn ours(&self) -> Result<(Vec<Model<AnyDevice>>, Vec<Tensor>)> {
        let Work { from, route, to_bf16, copies, parts, .. } = self.work;
        let models = match route {
            _ if parts == Parts::Scatter => {
                return Ok((Vec::new(), self.batch[0].scatter(SHARDS)?));
            }
            _ if parts == Parts::Gather => return Ok((Vec::new(), vec![self.batch.gather(HOST)?])),
            _ if from.is_none() => {
                let like =
                    |parameter: &Parameter| Parameter::uniform_sized(parameter.shape(), 1.0, GPU);
                vec![Checkpoint::open(self.file)?.build(|| self.model.iter().map(like).collect())?]
            }
            _ if to_bf16 => vec![self.model.to_dtype::<bf16>()?],
            _ if copies > 1 => self.model.replicate(vec![route[0]; copies])?,
            [there, back] => vec![self.model.to_device(*there)?.to_device(*back)?],
            _ => vec![self.model.to_device(route[0])?],
        };
        Ok((models, Vec::new()))
    }

    pub fn plain_tch(&self) -> Result<Vec<Vec<tch::Tensor>>> {
        let Work { from, route, to_bf16, copies, parts, .. } = self.work;
        let batch = || Vec::from_iter(self.batch.iter().map(Tensor::as_tch));
        let copy = |part: &tch::Tensor| part.to_device_(HOST.into(), Kind::Float, false, true);
        match parts {
            Parts::Scatter => return Ok(vec![batch()[0].chunk(4, 0).iter().map(copy).collect()]),
            Parts::Gather => return Ok(vec![vec![tch::Tensor::cat(&batch(), 0)]]),
            Parts::Whole => {}
        }
        let _no_grad = tch::no_grad_guard();
        let hop = |tensors: &[tch::Tensor], device: AnyDevice| -> Vec<_> {
            let kind = if to_bf16 { Kind::BFloat16 } else { Kind::Float };
            tensors
                .iter()
                .map(|tensor| {
                    tensor.to_device_(device.into(), kind, false, true).set_requires_grad(true)
                })
                .collect()
        };
        let copy = |_| -> Result<_> {
            let first = match from {
                Some(_) => hop(&self.tensors, route[0]),
                None => hop(
                    &tch::Tensor::read_safetensors(self.file)?
                        .into_iter()
                        .map(|(_, tensor)| tensor)
                        .collect::<Vec<_>>(),
                    GPU,
                ),
            };
            Ok(route[1..].iter().fold(first, |tensors, &device| hop(&tensors, device)))
        };
        let results = (0..copies).map(copy).collect();
        self.work.wait();
        results
    }
}
