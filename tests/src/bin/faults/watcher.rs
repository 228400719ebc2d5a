//! The supervisor's end of one worker: it records what that prints, and plays the bank in memory.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use lock_core::Fence;
use lock_tests::child::Child;
use tokio::{
    process::Command,
    sync::{mpsc, oneshot},
    task::{JoinError, JoinHandle},
};

use crate::{
    bank::Account,
    history::{History, Hold, Outcome, Role, Run, Verdict, now},
    plan::Plan,
};

#[derive(Clone, Copy)]
pub(crate) enum Order {
    /// SIGKILL, and start another.
    Kill,
    Stop,
    Resume,
    /// A command that the worker answers with `done`.
    Say(&'static str),
}

pub(crate) struct Watcher {
    orders: mpsc::Sender<(Order, oneshot::Sender<()>)>,
    task: JoinHandle<()>,
}

impl Watcher {
    pub(crate) fn start(
        worker: usize,
        target: String,
        plan: &Plan,
        history: &Arc<Mutex<History>>,
    ) -> Self {
        let mut seeds = fastrand::Rng::with_seed(plan.seed ^ (worker as u64) << 32);
        let args = plan.args.clone();
        let mut spawn = move || {
            let mut command = Command::new(std::env::current_exe().unwrap());
            let seed = seeds.u64(..).to_string();
            Child::spawn(
                command
                    .args(["worker", &worker.to_string(), &target, &seed])
                    .args(&args),
            )
        };
        let (orders, mut inbox) = mpsc::channel(1);
        let mut recorder = Recorder {
            worker,
            history: Arc::clone(history),
            open: HashMap::new(),
        };
        let task = tokio::spawn(async move {
            let (mut child, mut awaited) = (spawn(), None);
            loop {
                tokio::select! {
                    line = child.next_line() => match line.as_deref() {
                        Some("done") => drop(awaited.take()),
                        Some(line) => if let Some(answer) = recorder.record(line) {
                            child.send(&answer).await;
                        },
                        None => {
                            let died = format!("worker {worker} died by itself");
                            recorder.history.lock().unwrap().add_leftover(died);
                            return recorder.kill(&mut child).await;
                        }
                    },
                    order = inbox.recv() => {
                        let Some((order, pending)) = order else {
                            return recorder.kill(&mut child).await;
                        };
                        match order {
                            Order::Stop => child.stop(),
                            Order::Resume => child.resume(),
                            Order::Kill => {
                                recorder.kill(&mut child).await;
                                child = spawn();
                            }
                            Order::Say(command) => {
                                child.send(command).await;
                                awaited.replace(pending);
                            }
                        }
                    }
                }
            }
        });
        Self { orders, task }
    }

    /// Kills the worker. Fails if it could not be watched to the end.
    pub(crate) async fn end(self) -> Result<(), JoinError> {
        drop(self.orders);
        self.task.await
    }

    /// Ends when the order has been carried out, or the worker is gone.
    pub(crate) async fn order(&self, order: Order) {
        let (pending, carried_out) = oneshot::channel();
        let _ = self.orders.send((order, pending)).await;
        let _ = carried_out.await;
    }
}

struct Recorder {
    worker: usize,
    history: Arc<Mutex<History>>,
    /// By task and name.
    open: HashMap<(i64, i64), Hold>,
}

impl Recorder {
    /// Gives the answer, if a task waits for one.
    fn record(&mut self, line: &str) -> Option<String> {
        let (event, rest) = line.split_once(' ').unwrap_or((line, ""));
        let numbers: Vec<i64> = rest
            .split(' ')
            .map_while(|number| number.parse().ok())
            .collect();
        let mut history = self.history.lock().unwrap();
        match (event, &numbers[..]) {
            ("hold" | "scope", &[task, role, name, fence, asked, granted, deadline]) => {
                let hold = Hold {
                    worker: self.worker,
                    role: Role::ALL[role as usize],
                    name: name as usize,
                    fence: Fence::try_from(fence).unwrap(),
                    asked,
                    granted,
                    ended: granted,
                    deadline,
                    verdict: Verdict::Killed,
                    in_scope: event == "scope",
                };
                self.open.insert((task, name), hold);
            }
            ("read", &[task, name, fence]) => {
                return Some(
                    match history.bank.read(name as usize, fence.try_into().ok()) {
                        Ok(Account { balance, moves }) => format!("{task} 1 {balance} {moves}"),
                        Err(_) => format!("{task} 0"),
                    },
                );
            }
            ("write", [task, id, changes @ ..]) => {
                let changes = [0, 1].map(|index| {
                    let [name, fence, balance, moves] = changes.as_chunks().0[index];
                    (
                        name as usize,
                        fence.try_into().unwrap(),
                        Account { balance, moves },
                    )
                });
                let written = history.bank.write(*id, changes);
                return Some(format!("{task} {}", u8::from(written.is_ok())));
            }
            ("transfer", &[id, outcome]) => {
                history
                    .transfers
                    .push((id, Outcome::ALL[outcome as usize], now()))
            }
            ("end", &[task, name, ended, deadline, held]) => {
                let verdict = if held == 1 {
                    Verdict::Held
                } else {
                    Verdict::Told
                };
                let hold = self.open.remove(&(task, name)).unwrap();
                *history.confirmed.entry(hold.role).or_default() += held as usize;
                history.holds.push(Hold {
                    ended,
                    deadline,
                    verdict,
                    ..hold
                });
            }
            ("audit", &[total]) => history.audits.push((total, now())),
            ("run", &[job, period, called, returned]) => history.runs.push(Run {
                job,
                period,
                called,
                returned,
            }),
            ("cancelled", &[waited]) => history.abandoned.push(waited),
            ("leftover", _) => history.add_leftover(rest.to_owned()),
            _ => panic!("a worker said {line:?}"),
        }
        None
    }

    async fn kill(&mut self, child: &mut Child) {
        child.kill().await;
        // The last line may have been cut short.
        let mut last = None;
        while let Some(line) = child.next_line().await {
            if let Some(whole) = last.replace(line) {
                self.record(&whole);
            }
        }
        // All that is known of these is their grant: each may have released before it could say so.
        self.history
            .lock()
            .unwrap()
            .holds
            .extend(self.open.drain().map(|(_, hold)| hold));
    }
}
