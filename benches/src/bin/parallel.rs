//! A training step on two replicas, against PyTorch's DistributedDataParallel and FSDP2 on the same cores.
//!
//! With a checkpoint as its argument, this is one of two ranks, and answers as `peers/ddp.py` does.

use std::process::Command;
use std::{env, io, net::TcpListener, path::Path};

use anyhow::{Result, ensure};
use typetorch::nn::LinearOf;
use typetorch::optim::AdamW;
use typetorch::prelude::*;
use typetorch_benches::peer::{Peer, peak_mib, python};
use typetorch_benches::timing::{race, report, timed};

type Rows<D> = Tensor<shape![Batch, Dyn], f32, D>;
type Layers<D> = Vec<Stage<LinearOf<Dyn, Dyn, D>>>;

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
            layers: (0..depth).map(|_| LinearOf::new_sized(width, width, Cpu).into()).collect(),
            data: Data { x: batch(), y: batch() },
        }
    }
}

fn forward<D: Device>(layers: &Layers<D>, x: &Rows<D>) -> typetorch::Result<Rows<D>> {
    layers.iter().try_fold(x.detach(), |x, layer| layer.run(&x, |layer, x| layer.forward(x).tanh()))
}

struct Trainer {
    parallel: DataParallel<Layers<AnyDevice>>,
    optimizer: AdamW,
    data: Data<AnyDevice>,
}

impl Trainer {
    fn new(file: &Path, sizes: [usize; 3], mode: &str, devices: &[AnyDevice]) -> Result<Self> {
        let mut problem = outline(|| Problem::new(sizes));
        problem.load(file)?;
        let options = ParallelOptions::new();
        let options = if mode == "sharded" { options.shard_stages() } else { options };
        let parallel = DataParallel::new_with(problem.layers, devices, &options)?;
        let (optimizer, data) = (
            AdamW::new(parallel.model(), 1e-3)?,
            parallel.world().shard(&problem.data.to_device(Cpu)?)?,
        );
        Ok(Self { parallel, optimizer, data })
    }

    fn step(&mut self) -> Result<f64> {
        timed(|| {
            self.parallel.step(&mut self.optimizer, &self.data, |_, layers, data| {
                Ok(Loss::mean(forward(layers, &data.x)?.mse_loss(&data.y), data.y.numel()))
            })
        })
    }

    fn loss(&mut self) -> Result<f64> {
        let found = self.parallel.infer(&self.data.x, |_, layers, x| Ok(forward(layers, &x)?))?;
        Ok(found.mse_loss(&self.data.y).item().into())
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

    /// The most memory that either has had, in MiB.
    fn peak(&self) -> Result<f64> {
        Ok(peak_mib(self.0[0].id())?.max(peak_mib(self.0[1].id())?))
    }

    /// The mean of the ranks' answers.
    fn ask(&self, request: &str) -> Result<f64> {
        self.0.iter().try_for_each(|rank| rank.send(request))?;
        self.0.iter().map(|rank| Ok(rank.receive::<f64>()? / 2.0)).sum()
    }
}

/// `targets` are for one process and for two.
fn compare(mode: &str, sizes: [usize; 3], runs: usize, targets: [Option<f64>; 2]) -> Result<()> {
    let (folder, peer) = (tempfile::tempdir()?, if mode == "sharded" { "FSDP2" } else { "DDP" });
    let (file, name) =
        (folder.path().join("problem.safetensors"), format!("{} layers of {}", sizes[0], sizes[1]));
    Problem::new(sizes).save(&file)?;
    let mut threads = Trainer::new(&file, sizes, mode, &[AnyDevice::Cpu(0), AnyDevice::Cpu(1)])?;
    let processes = Ranks::start(
        Command::new(env::current_exe()?).arg(&file).args([mode, &serde_json::to_string(&sizes)?]),
    )?;
    let theirs = Ranks::start(python(include_str!("../../peers/ddp.py"))?.arg(&file).arg(mode))?;

    // A few steps, before rounding has had time to grow, must agree.
    for _ in 0..3 {
        threads.step().and(processes.ask("step")).and(theirs.ask("step"))?;
    }
    let losses = [threads.loss()?, processes.ask("loss")?, theirs.ask("loss")?];
    ensure!(
        losses.iter().all(|loss| (loss / losses[2] - 1.0).abs() < 1e-3),
        "{name}: the losses differ: {losses:?}"
    );

    let times = race(
        runs,
        [&mut || threads.step(), &mut || processes.ask("step"), &mut || theirs.ask("step")],
    )?;
    report(&format!("{name}, one process"), times[0], (peer, times[2]), targets[0]);
    report(&format!("{name}, two processes"), times[1], (peer, times[2]), targets[1]);
    println!("    a rank's peak: {:.0} MiB against {:.0}", processes.peak()?, theirs.peak()?);
    Ok(())
}

fn main() -> Result<()> {
    if let [file, mode, sizes] = &env::args().skip(1).collect::<Vec<_>>()[..] {
        let mut trainer =
            Trainer::new(file.as_ref(), serde_json::from_str(sizes)?, mode, &[AnyDevice::Cpu(0)])?;
        for request in io::stdin().lines() {
            println!("{}", if request? == "loss" { trainer.loss() } else { trainer.step() }?);
        }
        return Ok(());
    }
    println!("A training step with AdamW on two replicas");
    compare("replicated", [24, 128, 32], 40, [Some(2.0), Some(1.2)])?;
    compare("replicated", [4, 2048, 128], 3, [Some(1.3), Some(1.2)])?;
    println!("The same, with each layer a sharded stage");
    compare("sharded", [24, 128, 32], 10, [None, Some(5.0)])?;
    compare("sharded", [8, 2048, 64], 3, [None, Some(2.0)])
}
