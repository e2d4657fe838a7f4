//! Timing contenders in turns, so that a drift of the machine falls on all of them alike.

use std::hint::black_box;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::Result;

/// How often the contenders take turns.
const ROUNDS: usize = 5;

/// How many whole runs a published figure is from.
pub const RUNS: usize = 3;

/// How long a new process rests before work that a program does once.
pub const IDLE: Duration = Duration::from_secs(5);

/// Does the work once, and returns its milliseconds.
pub type Contender<'a> = &'a mut dyn FnMut() -> Result<f64>;

/// The milliseconds that `work` takes. Dropping its result is left out.
pub fn timed<T, E: Into<anyhow::Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<f64> {
    let start = Instant::now();
    let _result = black_box(work().map_err(Into::into)?);
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

/// The mean milliseconds of `calls` calls of work too short to time alone, with their drops.
pub fn timed_each<T>(calls: usize, mut work: impl FnMut() -> T) -> Result<f64> {
    let start = Instant::now();
    for _ in 0..calls {
        black_box(work());
    }
    Ok(start.elapsed().as_secs_f64() * 1e3 / calls as f64)
}

/// One contender's milliseconds.
#[derive(Clone, Copy, Debug)]
pub struct Times {
    /// The very first call, which the others leave out.
    pub first: f64,
    /// The median of the later calls.
    pub median: f64,
    /// Half the distance between their quartiles, as a share of the median.
    pub spread: f64,
}

/// Times each contender, which runs once before any turn, and `runs` times in each of its turns. No further
/// round starts after `TYPETORCH_BENCH_SECONDS`, if that is set.
pub fn race<const N: usize>(runs: usize, mut contenders: [Contender<'_>; N]) -> Result<[Times; N]> {
    let mut times = [const { Vec::new() }; N];
    let budget =
        std::env::var("TYPETORCH_BENCH_SECONDS").map_or(Ok(f64::INFINITY), |text| text.parse())?;
    // A peer that is still starting would take cores from the others.
    for (work, times) in contenders.iter_mut().zip(&mut times) {
        times.push(work()?);
    }
    let start = Instant::now();
    for _ in (0..ROUNDS).take_while(|&round| round == 0 || start.elapsed().as_secs_f64() < budget) {
        for (work, times) in contenders.iter_mut().zip(&mut times) {
            // The last contender's threads spin for a while.
            thread::sleep(Duration::from_millis(50));
            for _ in 0..runs {
                times.push(work()?);
            }
        }
    }
    Ok(times.map(|mut times| {
        let first = times.remove(0);
        times.sort_by(f64::total_cmp);
        let [low, median, high] = [1, 2, 3].map(|quarters| times[times.len() * quarters / 4]);
        Times { first, median, spread: (high - low) / 2.0 / median }
    }))
}

/// Milliseconds, printed to three figures in a unit that suits them.
pub struct Millis(pub f64);

impl fmt::Display for Millis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (value, unit) = if self.0 < 0.1 { (self.0 * 1e3, "µs") } else { (self.0, "ms") };
        let decimals = if value < 10.0 { 2 } else { usize::from(value < 100.0) };
        f.pad(&format!("{value:.decimals$} {unit}"))
    }
}

/// Our times, and how many times faster than a peer we were, in each whole run.
#[derive(Default)]
pub struct Ratios {
    times: Vec<f64>,
    /// From the least.
    pub all: Vec<f64>,
}

impl Ratios {
    /// Adds a run.
    pub fn add(&mut self, ours: f64, theirs: f64) {
        for (list, value) in [(&mut self.times, ours), (&mut self.all, theirs / ours)] {
            list.push(value);
            list.sort_by(f64::total_cmp);
        }
    }

    /// The least and the greatest.
    pub fn range(&self) -> String {
        let ends = self.all.first().zip(self.all.last());
        ends.map(|(least, most)| format!("{least:.2} to {most:.2}x")).unwrap_or_default()
    }
}

/// Two cells of a table: our median time, and the range.
impl fmt::Display for Ratios {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = self.times.get(self.times.len() / 2).map(|&time| Millis(time).to_string());
        write!(f, "{} | {}", time.unwrap_or_default(), self.range())
    }
}

/// Prints how many times faster than `peer` we are, beside the target if there is one.
pub fn report(work: &str, ours: Times, (peer, theirs): (&str, Times), target: Option<f64>) {
    let ratio = theirs.median / ours.median;
    let verdict = match target {
        Some(target) if ratio < target => format!("  UNDER the target of {target:.2}x"),
        Some(target) => format!("  target {target:.2}x"),
        None => String::new(),
    };
    // Such as where a library compiles a kernel for each new shape.
    let first = match [ours, theirs].iter().any(|times| times.first > 3.0 * times.median) {
        true => format!("  (first {} against {})", Millis(ours.first), Millis(theirs.first)),
        false => String::new(),
    };
    let [ours, theirs] = [ours, theirs]
        .map(|times| format!("{:>9} ±{:<2.0}%", Millis(times.median), times.spread * 100.0));
    println!("  {work:<36} {ours} against {theirs} {ratio:>6.2}x {peer}{verdict}{first}");
}
