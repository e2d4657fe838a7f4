//! A training step on two replicas, against PyTorch's DistributedDataParallel on the same cores.
//!
//! With a checkpoint as its argument, this is one of two ranks, and answers as `peers/ddp.py` does.

use std::process::Command;
use std::{env, io, net::TcpListener, path::Path};

use anyhow::{Result, ensure};
use typetorch::nn::LinearOf;
use typetorch::optim::AdamW;
use typetorch::prelude::*;
use typetorch_benches::peer::{Peer, python};
use typetorch_benches::timing::{race, report, timed};

type Rows<D> = Tensor<shape![Batch, Dyn], f32, D>;
type Layers<D> = Vec<LinearOf<Dyn, Dyn, D>>;

#[derive(ToDevice, Parameters)]
struct Data<D: Device> {
    x: Rows<D>,
    y: Rows<D>,
}

#[derive(Parameters)]
struct Problem {
    #[typetorch(flatten)]
    layers: Layers<Cpu>,
    #[typetorch(flatten)]
    data: Data<Cpu>,
}

impl Problem {
    fn new([depth, width, rows]: [usize; 3]) -> Self {
        let batch = || Tensor::randn_sized([2 * rows, width], Cpu);
        Self {
            layers: (0..depth).map(|_| LinearOf::new_sized(width, width, Cpu)).collect(),
            data: Data { x: batch(), y: batch() },
        }
    }
}

fn loss<D: Device>(layers: &Layers<D>, data: &Data<D>) -> Tensor<(), f32, D> {
    layers.iter().fold(data.x.detach(), |x, layer| layer.forward(&x).tanh()).mse_loss(&data.y)
}

struct Trainer {
    parallel: DataParallel<Layers<AnyDevice>>,
    optimizer: AdamW,
    data: Data<AnyDevice>,
}

impl Trainer {
    fn new(file: &Path, sizes: [usize; 3], devices: &[AnyDevice]) -> Result<Self> {
        let mut problem = Problem::new(sizes);
        problem.load(file)?;
        let parallel = DataParallel::new(problem.layers, devices)?;
        let (optimizer, data) =
            (AdamW::new(parallel.model(), 1e-3)?, parallel.world().shard(&problem.data)?);
        Ok(Self { parallel, optimizer, data })
    }

    fn step(&mut self) -> Result<f64> {
        timed(|| {
            self.parallel.step(&mut self.optimizer, &self.data, |_, layers, data| {
                Ok(Loss::mean(loss(layers, &data), data.y.numel()))
            })
        })
    }

    fn loss(&self) -> f64 {
        no_grad(|| loss(self.parallel.model(), &self.data).item().into())
    }
}

/// Two ranks on loopback, which share the cores.
struct Ranks([Peer; 2]);

impl Ranks {
    fn start(command: &mut Command) -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        command.envs([
            ("WORLD_SIZE", "2"),
            ("MASTER_ADDR", "127.0.0.1"),
            ("GLOO_SOCKET_IFNAME", "lo"),
        ]);
        command
            .env("MASTER_PORT", port.to_string())
            .env("OMP_NUM_THREADS", (tch::get_num_threads() / 2).max(1).to_string());
        Ok(Self([Peer::start(command.env("RANK", "0"))?, Peer::start(command.env("RANK", "1"))?]))
    }

    /// The mean of the ranks' answers.
    fn ask(&self, request: &str) -> Result<f64> {
        self.0.iter().try_for_each(|rank| rank.send(request))?;
        self.0.iter().map(|rank| Ok(rank.receive::<f64>()? / 2.0)).sum()
    }
}

fn compare(name: &str, sizes: [usize; 3], runs: usize, target: f64) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("problem.safetensors");
    Problem::new(sizes).save(&file)?;
    let mut threads = Trainer::new(&file, sizes, &[AnyDevice::Cpu(0), AnyDevice::Cpu(1)])?;
    let processes = Ranks::start(
        Command::new(env::current_exe()?).arg(&file).arg(serde_json::to_string(&sizes)?),
    )?;
    let ddp = Ranks::start(python(include_str!("../../peers/ddp.py"))?.arg(&file))?;

    // A few steps, before rounding has had time to grow, must agree.
    for _ in 0..3 {
        threads.step().and(processes.ask("step")).and(ddp.ask("step"))?;
    }
    let losses = [threads.loss(), processes.ask("loss")?, ddp.ask("loss")?];
    ensure!(
        losses.iter().all(|loss| (loss / losses[2] - 1.0).abs() < 1e-3),
        "{name}: the losses differ: {losses:?}"
    );

    let [threads, processes, ddp] = race(
        runs,
        [&mut || threads.step(), &mut || processes.ask("step"), &mut || ddp.ask("step")],
    )?;
    report(&format!("{name}, one process"), threads, ("DDP", ddp), Some(target));
    report(&format!("{name}, two processes"), processes, ("DDP", ddp), Some(1.0));
    Ok(())
}

fn main() -> Result<()> {
    if let [file, sizes] = &env::args().skip(1).collect::<Vec<_>>()[..] {
        let mut trainer =
            Trainer::new(file.as_ref(), serde_json::from_str(sizes)?, &[AnyDevice::Cpu(0)])?;
        for request in io::stdin().lines() {
            println!("{}", if request? == "loss" { trainer.loss() } else { trainer.step()? });
        }
        return Ok(());
    }
    println!("A training step with AdamW on two replicas");
    compare("24 layers of 128", [24, 128, 32], 40, 2.0)?;
    compare("4 layers of 2,048", [4, 2048, 128], 3, 1.0)
}
