//! Copies, casts, replicas, scatters and gathers, against plain tch, PyTorch and the hardware's limit.
//!
//! Each contender has processes of its own, and is timed as programs work: once, after 5 idle seconds, and
//! repeatedly, with the drops. A number as an argument is the seed of the drawn model, and a word picks the models
//! with it in their names. `gpu` keeps only the work that uses one, and `quick` makes one run of the repeated
//! work. The ratios are also written to `moves.json` beside the program, for `scripts/chart`.

mod contender;
mod scaling;
mod work;

use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, fs, path::Path};

use anyhow::{Result, ensure};
use serde_json::json;
use typetorch::prelude::*;
use typetorch_benches::shapes;
use typetorch_benches::timing::{Millis, RUNS, Ratios, race};

use crate::contender::Contender;
use crate::work::Work;

/// Work that is within this factor of the limit has met its target too.
const NEAR: f64 = 1.15;

fn main() -> Result<()> {
    if contender::serve()? {
        return Ok(());
    }
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
    let (seeds, mut words): (Vec<_>, Vec<_>) =
        env::args().skip(1).partition(|word| word.parse::<u64>().is_ok());
    let seed = seeds.first().map_or(Ok(now), |seed| seed.parse())?;
    let [gpu_only, quick] =
        ["gpu", "quick"].map(|flag| words.extract_if(.., |word| word == flag).count() > 0);
    let wanted = |name: &str| words.is_empty() || words.iter().any(|word| name.contains(word));
    let [copy, cast, replicate, scatter, gather, upload, download, round_trip, load] = Work::ALL;
    let models = [
        ("GPT-2", shapes::large(), vec![copy, cast, replicate, upload, download, load]),
        ("ResNet-18", shapes::resnet18(), vec![copy, cast, upload, download]),
        ("3,000 small tensors", shapes::uneven(), vec![copy, cast, round_trip]),
        ("one tiny layer", vec![vec![8, 8], vec![8]], vec![copy, cast, upload]),
        ("one small batch", vec![vec![32, 784]], vec![copy, cast, upload]),
        ("a batch of 1 MiB", vec![vec![256, 1024]], vec![copy, cast, scatter, gather]),
        ("an image batch", vec![vec![32, 3, 224, 224]], vec![scatter, gather, upload]),
        ("a tensor of 1 GiB", vec![vec![1 << 14, 1 << 14]], vec![copy, gather, upload, download]),
        (&format!("drawn from seed {seed}"), shapes::drawn(seed), vec![copy, upload, download]),
    ];
    println!("Moves, on {} threads", tch::get_num_threads());
    if !tch::Cuda::is_available() {
        println!("skipped on CUDA: no GPU is present");
    }
    let (folder, mut rows) = (tempfile::tempdir()?, Vec::new());
    for (name, shapes, works) in models.iter().filter(|(name, ..)| wanted(name)) {
        let (model, file) = (shapes::model(shapes), folder.path().join(name));
        model.save(&file)?;
        let works =
            works.iter().filter(|work| work.is_possible() && (work.uses_gpu() || !gpu_only));
        let row = |&work| {
            (
                format!("{}, {name}", Work::name(work)),
                work,
                file.clone(),
                4 * model.parameter_count(),
            )
        };
        rows.extend(works.map(row).map(|row| (row, [(); 3].map(|()| Ratios::default()))));
    }
    for _ in 0..if quick { 1 } else { RUNS } {
        for ((title, work, file, bytes), [all_once, all_repeated, to_limit]) in &mut rows {
            println!("{title}, {:.1} MiB", *bytes as f64 / 1048576.0);
            let [ours, tch, torch, limit] = repeated(*work, file, *bytes)?;
            print_times("repeated", [ours, tch, torch], Some(limit), 2.0);
            all_repeated.add(ours, tch.min(torch));
            to_limit.add(ours, limit);
            if !quick && *bytes >= 1 << 20 {
                let [ours, tch, torch] =
                    Contender::ALL.map(|contender| contender.once(*work, file));
                let times @ [ours, tch, torch] = [ours?, tch?, torch?];
                let needs_limit = tch.min(torch) < 1.3 * ours && !work.uses_gpu();
                print_times(
                    "once",
                    times,
                    needs_limit.then(|| contender::fill(*work, *bytes)).transpose()?,
                    1.3,
                );
                all_once.add(ours, tch.min(torch));
            }
        }
    }
    println!(
        "\nOur time, and our speed against the faster peer: once; repeated; and that against a warm copy"
    );
    let mut chart = Vec::new();
    for ((title, ..), [once, repeated, to_limit]) in &rows {
        println!("| {title} | {once} | {repeated} | {} |", to_limit.range());
        chart.push(json!({ "work": title, "once": once.all, "repeated": repeated.all }));
    }
    fs::write(env::current_exe()?.with_extension("json"), serde_json::to_string_pretty(&chart)?)?;
    if wanted("scaling") && !gpu_only { scaling::run() } else { Ok(()) }
}

/// The medians of the contenders and of a copy into warm memory.
fn repeated(work: Work, file: &Path, bytes: usize) -> Result<[f64; 4]> {
    let [ours, tch, torch] = Contender::ALL.map(|contender| contender.start(work, file));
    let peers @ [ours, tch, torch] = &[ours?, tch?, torch?];
    let sums = peers.iter().map(|peer| peer.ask("checksum")).collect::<Result<Vec<f64>>>()?;
    ensure!(sums.iter().all(|&sum| sum == sums[0]), "the results differ: {sums:?}");

    let calls = ((32 << 20) / bytes).clamp(2, 500);
    let (request, mut limit) = (calls.to_string(), work.limit(bytes));
    let mut limit = || typetorch_benches::timing::timed_each(calls, &mut limit);
    let times = race(
        1,
        [
            &mut || ours.ask(&request),
            &mut || tch.ask(&request),
            &mut || torch.ask(&request),
            &mut limit,
        ],
    )?;
    Ok(times.map(|times| times.median))
}

fn print_times(way: &str, times @ [ours, tch, torch]: [f64; 3], limit: Option<f64>, target: f64) {
    let ratio = tch.min(torch) / ours;
    let is_met = ratio >= target || limit.is_some_and(|limit| ours <= NEAR * limit);
    let verdict =
        if is_met { String::new() } else { format!("  UNDER the target of {target:.1}x") };
    let ([ours, tch, torch], limit) =
        (times.map(Millis), limit.map(|limit| format!(", the limit {}", Millis(limit))));
    println!(
        "  {way:<9} {ours:>9} {ratio:>5.2}x; tch {tch}, PyTorch {torch}{}{verdict}",
        limit.unwrap_or_default()
    );
}
