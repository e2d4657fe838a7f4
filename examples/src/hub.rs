//! A published model's files, from a folder or from the Hugging Face Hub.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use typetorch::Checkpoint;

/// Where a model's files are.
pub enum Source {
    /// A folder on this machine.
    Folder(PathBuf),
    /// A repository, whose files are downloaded once into Hugging Face's cache.
    Hub(HFRepositorySync<RepoTypeModel>),
}

impl Source {
    /// The folder `name` if there is one, else the repository of that name.
    pub fn new(name: &str) -> Result<Self> {
        if Path::new(name).is_dir() {
            return Ok(Self::Folder(name.into()));
        }
        let is_word = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ensure!(
            !Path::new(name).exists() && name.trim().splitn(2, '/').all(is_word),
            "{name:?} is neither a folder nor a repository's name, such as distilbert/distilgpt2"
        );
        let (owner, repository) = hf_hub::split_id(name.trim());
        Ok(Self::Hub(HFClientSync::new()?.model(owner, repository)))
    }

    /// The path of `file`. One that is in the cache needs no network.
    pub fn file(&self, file: &str) -> Result<PathBuf> {
        match self {
            Self::Folder(folder) => {
                let path = folder.join(file);
                ensure!(path.is_file(), "the folder {} has no {file}", folder.display());
                Ok(path)
            }
            Self::Hub(repository) => {
                let request = || repository.download_file().filename(file);
                let download = |_| request().progress(Download(byte_bar(file))).send();
                request().local_files_only(true).send().or_else(download).map_err(|error| {
                    let name = repository.repo_path();
                    anyhow!("{name} is not a folder, and its {file} cannot be downloaded: {error}")
                })
            }
        }
    }

    /// The weights, in one file or in shards, of safetensors or of `torch.save`. A load shows its progress.
    pub fn weights(&self) -> Result<Checkpoint<'static>> {
        let path = match self {
            Self::Folder(folder) => folder.clone(),
            Self::Hub(_) => {
                let find = |name: &str| {
                    self.file(name).or_else(|error| self.shards(name).map_err(|_| error))
                };
                find("model.safetensors")
                    .or_else(|error| find("pytorch_model.bin").map_err(|_| error))?
            }
        };
        let bar = byte_bar("loading");
        Ok(Checkpoint::open(path)?.progress(move |read, total| {
            bar.set_length(total);
            bar.set_position(read);
        }))
    }

    /// The path of the index that stands for the file `whole`, with its shards beside it.
    fn shards(&self, whole: &str) -> Result<PathBuf> {
        let name = format!("{whole}.index.json");
        let index: serde_json::Value = serde_json::from_str(&self.read(&name)?)?;
        let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        for shard in BTreeSet::from_iter(shards.filter_map(|shard| shard.as_str())) {
            self.file(shard)?;
        }
        self.file(&name)
    }

    /// The text of `file`.
    pub fn read(&self, file: &str) -> Result<String> {
        let path = self.file(file)?;
        fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
    }
}

/// A progress bar of bytes, shown on standard error if that is a terminal, until it is dropped.
pub fn byte_bar(label: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}");
    ProgressBar::no_length()
        .with_style(style.expect("a valid template"))
        .with_finish(ProgressFinish::AndClear)
        .with_message(label.to_owned())
}

struct Download(ProgressBar);

impl ProgressHandler for Download {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                self.0.set_position(files.iter().map(|file| file.bytes_completed).sum());
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed);
            }
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
