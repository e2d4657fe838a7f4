//! Copies, casts and replicas, against plain tch, PyTorch and the hardware's limit.
//!
//! A number as an argument is the seed of the drawn model, and a word picks the models with it in
//! their names. The word `gpu` keeps only the work that uses one. The medians
//! are also written to `moves.json` beside the program, for `scripts/chart`.

mod scaling;
mod work;

use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, fs, path::Path};

use anyhow::{Result, ensure};
use serde_json::json;
use typetorch::prelude::*;
use typetorch_benches::peer::{Peer, python};
use typetorch_benches::shapes::{self, Model};
use typetorch_benches::timing::{Millis, Times, race, report, timed, timed_each};

use crate::work::{Source, Work};

/// The work to time on one model, each with its target against the faster of tch and PyTorch.
type Plan = Vec<(Work, Option<f64>)>;

fn main() -> Result<()> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
    let (seeds, mut words): (Vec<_>, Vec<_>) =
        env::args().skip(1).partition(|word| word.parse::<u64>().is_ok());
    let seed = seeds.first().map_or(Ok(now), |seed| seed.parse())?;
    let gpu_only = words.extract_if(.., |word| word == "gpu").count() > 0;
    let wanted = |name: &str| words.is_empty() || words.iter().any(|word| name.contains(word));
    let [copy, cast, replicate, upload, download, round_trip, load] = Work::ALL;
    let within_a_tenth = Some(1.0 / 1.1);
    let untargeted = || vec![(copy, None), (cast, None), (upload, None), (download, None)];
    let (three, two) = (Some(3.0), Some(2.0));
    let models: [(&str, _, Plan); 8] = [
        (
            "GPT-2",
            shapes::large(),
            vec![
                (copy, three),
                (cast, three),
                (replicate, three),
                (upload, Some(2.5)),
                (download, three),
                (load, two),
            ],
        ),
        ("ResNet-18", shapes::resnet18(), untargeted()),
        (
            "2,000 small tensors",
            shapes::small(),
            vec![(copy, two), (cast, two), (round_trip, Some(8.0))],
        ),
        (
            "one tiny layer",
            vec![vec![8, 8], vec![8]],
            vec![(copy, within_a_tenth), (cast, within_a_tenth), (upload, within_a_tenth)],
        ),
        (
            "one small batch",
            vec![vec![32, 784]],
            vec![(copy, within_a_tenth), (cast, within_a_tenth), (upload, within_a_tenth)],
        ),
        (
            "one image batch",
            vec![vec![32, 3, 224, 224]],
            vec![(copy, within_a_tenth), (cast, within_a_tenth), (upload, within_a_tenth)],
        ),
        ("one 1 GiB tensor", vec![vec![1 << 28]], untargeted()),
        (&format!("drawn from seed {seed}"), shapes::drawn(seed), untargeted()),
    ];
    println!("Moves, on {} threads", tch::get_num_threads());
    if !tch::Cuda::is_available() {
        println!("skipped on CUDA: no GPU is present");
    }
    let mut rows = Vec::new();
    for (name, shapes, plan) in models.into_iter().filter(|(name, ..)| wanted(name)) {
        let folder = tempfile::tempdir()?;
        let (model, file) = (shapes::model(&shapes), folder.path().join("model.safetensors"));
        model.save(&file)?;
        let peer = || python(include_str!("../../../peers/moves.py"));
        let peers = [
            Peer::start(peer()?.arg(&file))?,
            Peer::start(peer()?.arg(&file).env("THP_MEM_ALLOC_ENABLE", "1"))?,
        ];
        for (work, target) in plan
            .into_iter()
            .filter(|(work, _)| work.is_possible() && (work.uses_gpu() || !gpu_only))
        {
            let medians =
                compare(&format!("{}, {name}", work.name), work, target, &model, &file, &peers)?;
            rows.push(json!({ "work": work.name, "model": name, "milliseconds": medians }));
        }
    }
    fs::write(env::current_exe()?.with_extension("json"), serde_json::to_string_pretty(&rows)?)?;
    if wanted("scaling") && !gpu_only { scaling::run() } else { Ok(()) }
}

const CONTENDERS: [&str; 5] = ["typetorch", "tch", "PyTorch", "PyTorch at its best", "the limit"];

fn compare(
    title: &str,
    work: Work,
    target: Option<f64>,
    model: &Model<Cpu>,
    file: &Path,
    peers: &[Peer; 2],
) -> Result<serde_json::Value> {
    let source = Source::new(work, model, file)?;
    let bytes = 4 * model.parameter_count();
    let calls = if bytes < 1 << 20 { 500 } else { 1 };
    let ask = |peer: &Peer, question: &str, calls| {
        peer.ask::<f64>(&format!("{question} {} {calls}", work.request()))
    };
    let [plain, tuned] = peers;
    let mut limit = work.limit(bytes);
    let mut measure = |fresh: bool| {
        let question = if fresh { "fresh" } else { "again" };
        race(
            if bytes < 100 << 20 { 10 } else { 2 },
            [
                &mut || time(fresh, calls, || source.ours()),
                &mut || time(fresh, calls, || source.plain_tch()),
                &mut || ask(plain, question, calls),
                &mut || ask(tuned, question, calls),
                &mut || time(false, calls, &mut limit),
            ],
        )
    };
    // Tiny work is timed in a loop, so its memory is never fresh.
    let times = measure(calls == 1)?;
    let again = if calls == 1 { measure(false)? } else { times };

    let (ours, our_peak) = peak(|| source.ours())?;
    let (theirs, their_peak) = peak(|| source.plain_tch())?;
    let sums = [
        checksum(ours[ours.len() - 1].iter().map(|parameter| parameter.as_tch())),
        checksum(theirs[theirs.len() - 1].iter()),
        ask(plain, "checksum", 1)?,
        ask(tuned, "checksum", 1)?,
    ];
    ensure!(sums.iter().all(|&sum| sum == sums[0]), "{title}: the results differ: {sums:?}");
    let peaks = [our_peak, their_peak, ask(plain, "peak", 1)?, ask(tuned, "peak", 1)?];

    println!("\n{title} ({} tensors, {:.1} MiB)", model.len(), bytes as f64 / 1048576.0);
    println!(
        "  {:<20} {:>21} {:>21} {:>10} {:>10}",
        "", "into fresh memory", "again and again", "first call", "host peak"
    );
    for (index, name) in CONTENDERS.into_iter().enumerate() {
        let cell = |all: &[Times; 5]| {
            let Times { median, spread, .. } = all[index];
            format!(
                "{:>9} ±{:<2.0}% {:>5.2}x",
                Millis(median),
                spread * 100.0,
                median / all[0].median
            )
        };
        let peak = peaks.get(index).map_or(String::new(), |peak| format!("{peak:>6.0} MiB"));
        println!(
            "  {name:<20} {} {} {:>10} {peak}",
            cell(&times),
            cell(&again),
            Millis(times[index].first)
        );
    }
    let faster = if times[1].median < times[2].median { 1 } else { 2 };
    report("the faster peer as it comes", times[0], (CONTENDERS[faster], times[faster]), target);
    Ok(CONTENDERS.into_iter().zip(times).map(|(name, times)| (name, times.median)).collect())
}

/// Times `work`. With `fresh`, the allocator first gives its free memory back to the system, so
/// that the result needs new pages, as it does when a program moves a model once.
fn time<T>(fresh: bool, calls: usize, mut work: impl FnMut() -> Result<T>) -> Result<f64> {
    if fresh {
        trim();
    }
    if calls == 1 { timed(work) } else { timed_each(calls, || work().unwrap()) }
}

fn trim() {
    unsafe extern "C" {
        safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
    }
    malloc_trim(0);
    typetorch::empty_cache().expect("the cache can be emptied");
}

/// The sum of the results' bits, sixteen at a time.
fn checksum<'a>(tensors: impl Iterator<Item = &'a tch::Tensor>) -> f64 {
    let sum = |tensor: &tch::Tensor| {
        tensor.detach().view(-1).view_dtype(tch::Kind::Int16).sum(None).int64_value(&[])
    };
    tensors.map(sum).sum::<i64>() as f64
}

/// The result of `work`, and the most MiB that it added to this process.
fn peak<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let status = |field: &str| -> Result<f64> {
        let status = fs::read_to_string("/proc/self/status")?;
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap_or_default();
        Ok(line.trim_end_matches("kB").trim().parse()?)
    };
    trim();
    fs::write("/proc/self/clear_refs", "5")?;
    let before = status("VmRSS:")?;
    Ok((work()?, (status("VmHWM:")? - before) / 1024.0))
}
