//! The kinds of move, each as typetorch, plain tch and the bare hardware do it.

use std::path::Path;

use anyhow::Result;
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_benches::shapes::Model;

const HOST: AnyDevice = AnyDevice::Cpu(0);
const GPU: AnyDevice = AnyDevice::Cuda(0);

#[derive(Clone, Copy)]
pub struct Work {
    pub name: &'static str,
    /// `None` for a checkpoint file.
    from: Option<AnyDevice>,
    route: &'static [AnyDevice],
    to_bf16: bool,
    copies: usize,
}

impl Work {
    const COPY: Self =
        Self { name: "copy", from: Some(HOST), route: &[HOST], to_bf16: false, copies: 1 };

    pub const ALL: [Self; 7] = [
        Self::COPY,
        Self { name: "cast to bf16", to_bf16: true, ..Self::COPY },
        Self { name: "replicate twice", copies: 2, ..Self::COPY },
        Self { name: "host to GPU", route: &[GPU], ..Self::COPY },
        Self { name: "GPU to host", from: Some(GPU), ..Self::COPY },
        Self { name: "host to GPU and back", route: &[GPU, HOST], ..Self::COPY },
        Self { name: "file to GPU", from: None, route: &[GPU], ..Self::COPY },
    ];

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
            "{from} {route} {} {}",
            if self.to_bf16 { "bfloat16" } else { "float32" },
            self.copies
        )
    }

    /// The same bytes as one copy into memory that is warm, and pinned if a GPU is at the other end.
    pub fn limit(self, bytes: usize) -> impl FnMut() -> Result<()> {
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
            Ok(())
        }
    }
}

/// A model where some work starts from.
pub struct Source<'a> {
    work: Work,
    model: Model<AnyDevice>,
    /// The same tensors, as a tch user has them.
    tensors: Vec<tch::Tensor>,
    file: &'a Path,
}

impl<'a> Source<'a> {
    pub fn new(work: Work, model: &Model<Cpu>, file: &'a Path) -> Result<Self> {
        let model = model
            .iter()
            .map(Parameter::tied)
            .collect::<Vec<_>>()
            .into_device(work.from.unwrap_or(HOST))?;
        Ok(Self {
            work,
            tensors: model.iter().map(|parameter| parameter.as_tch().shallow_clone()).collect(),
            model,
            file,
        })
    }

    pub fn ours(&self) -> Result<Vec<Model<AnyDevice>>> {
        let Work { from, route, to_bf16, copies, .. } = self.work;
        Ok(match route {
            _ if from.is_none() => {
                let like =
                    |parameter: &Parameter| Parameter::uniform_sized(parameter.shape(), 1.0, GPU);
                vec![Checkpoint::open(self.file)?.build(|| self.model.iter().map(like).collect())?]
            }
            _ if to_bf16 => vec![self.model.to_dtype::<bf16>()?],
            _ if copies > 1 => self.model.replicate(vec![route[0]; copies])?,
            [there, back] => vec![self.model.to_device(*there)?.to_device(*back)?],
            _ => vec![self.model.to_device(route[0])?],
        })
    }

    pub fn plain_tch(&self) -> Result<Vec<Vec<tch::Tensor>>> {
        let Work { from, route, to_bf16, copies, .. } = self.work;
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
