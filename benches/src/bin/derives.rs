//! How long `cargo check` takes for a struct with all three derives, as its fields grow.

use std::process::Command;
use std::{env, fs, path::Path};

use anyhow::{Result, ensure};
use typetorch_benches::timing::{Millis, race, timed};

fn main() -> Result<()> {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let Some(cargo) = env::var_os("CARGO") else {
        println!("skipped the derives' compile time: it needs `cargo run`");
        return Ok(());
    };
    // Kept between runs, so that the dependencies are checked once.
    let folder = env::current_exe()?.with_file_name("derives-crate");
    fs::create_dir_all(folder.join("src"))?;
    let dependency = format!(
        "typetorch = {{ path = {:?}, features = [\"doc-only\"] }}",
        checkout.join("runtime")
    );
    fs::write(
        folder.join("Cargo.toml"),
        format!(
            "[package]\nname = \"wide\"\nedition = \"2024\"\n[workspace]\n[dependencies]\n{dependency}\n"
        ),
    )?;
    fs::copy(checkout.join("Cargo.lock"), folder.join("Cargo.lock"))?;

    let check = |fields: usize| {
        let fields: String = (0..fields)
            .map(|index| format!("pub f{index}: Parameter<S2<{index}, 8>, T, D>,\n"))
            .collect();
        let source = format!(
            "use typetorch::prelude::*;
             #[derive(ToDevice, Replicate, Parameters)]
             pub struct Wide<D: Device, T: Float> {{ pub on: std::marker::PhantomData<(D, T)>, {fields} }}
             pub fn go(wide: &Wide<Cpu, f32>) -> Wide<Cuda<0>, f32> {{ wide.to_device(Cuda::<0>).unwrap() }}"
        );
        fs::write(folder.join("src/lib.rs"), source)?;
        timed(|| {
            let mut command = Command::new(&cargo);
            let status = command
                .args(["check", "--quiet"])
                .current_dir(&folder)
                .env("CARGO_INCREMENTAL", "0")
                .status()?;
            ensure!(status.success(), "the struct does not compile");
            Ok(())
        })
    };
    let [empty, times @ ..] =
        race(1, [&mut || check(0), &mut || check(200), &mut || check(1000), &mut || check(2000)])?;
    println!(
        "`cargo check` of a derived struct, not incremental; with no fields it takes {}",
        Millis(empty.median)
    );
    for (fields, times) in [200.0, 1000.0, 2000.0].into_iter().zip(times) {
        println!(
            "  {fields:>5} fields {:>9}, {} for each",
            Millis(times.median),
            Millis((times.median - empty.median) / fields)
        );
    }
    Ok(())
}
