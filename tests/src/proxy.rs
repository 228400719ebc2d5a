//! A loopback TCP proxy that plays a faulty network.

use std::{
    io,
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU16, AtomicUsize, Ordering::SeqCst},
    },
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
    task::{AbortHandle, JoinSet},
};

/// Forwards connections to one loopback port, on the current runtime. Dropping it cuts them.
#[derive(Debug)]
pub struct Proxy {
    port: u16,
    network: Arc<Network>,
    listener: AbortHandle,
}

#[derive(Debug, Default)]
struct Network {
    upstream: AtomicU16,
    silent: watch::Sender<bool>,
    /// The number of the round trip whose answer starts a silence, or 0.
    silent_at: AtomicUsize,
    /// Each open connection holds a receiver, and ends when it is told.
    cut: watch::Sender<()>,
    connections: AtomicUsize,
    round_trips: AtomicUsize,
}

impl Proxy {
    /// Listens on a free port, and forwards to the port `upstream`.
    pub async fn start(upstream: u16) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await;
        let listener = listener.expect("a loopback port is free");
        let network = Arc::<Network>::default();
        network.upstream.store(upstream, SeqCst);
        Self {
            port: listener.local_addr().expect("it is bound").port(),
            listener: tokio::spawn(Arc::clone(&network).serve(listener)).abort_handle(),
            network,
        }
    }

    /// The port to connect to.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Forwards nothing more, not even a close, on old connections or new. Sockets stay open.
    pub fn silence(&self) {
        self.network.silent.send_replace(true);
    }

    /// Forwards `answers` more answers, and goes silent in place of the next. Ends at that moment.
    pub async fn silence_after(&self, answers: usize) {
        let at = self.round_trips() + answers + 1;
        self.network.silent_at.store(at, SeqCst);
        self.network.silent.send_replace(false);
        let _ = self
            .network
            .silent
            .subscribe()
            .wait_for(|silent| *silent)
            .await;
    }

    /// Forwards new connections to the port `upstream`.
    pub fn redirect(&self, upstream: u16) {
        self.network.upstream.store(upstream, SeqCst);
    }

    /// Ends the silence, and delivers what was held back.
    pub fn resume(&self) {
        self.network.silent_at.store(0, SeqCst);
        self.network.silent.send_replace(false);
    }

    /// Closes both ends of every open connection. New ones are still accepted.
    pub fn cut(&self) {
        self.network.cut.send_replace(());
    }

    /// How many connections were ever accepted.
    pub fn connections(&self) -> usize {
        self.network.connections.load(SeqCst)
    }

    /// How many connections are open now.
    pub fn open_connections(&self) -> usize {
        self.network.cut.receiver_count()
    }

    /// How many times a client has sent something and then been answered.
    pub fn round_trips(&self) -> usize {
        self.network.round_trips.load(SeqCst)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

impl Network {
    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            let (client, _) = listener.accept().await.expect("the proxy can accept");
            self.connections.fetch_add(1, SeqCst);
            let (network, mut cut) = (Arc::clone(&self), self.cut.subscribe());
            connections.spawn(async move {
                tokio::select! {
                    biased;
                    _ = cut.changed() => {}
                    // Either end sees a failure as its socket closing.
                    _ = network.relay(client) => {}
                }
            });
            while connections.try_join_next().is_some() {}
        }
    }

    async fn relay(&self, mut client: TcpStream) -> io::Result<()> {
        self.audible().await;
        let upstream = self.upstream.load(SeqCst);
        let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, upstream)).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        let asked = AtomicBool::new(false);
        let relayed = tokio::try_join!(
            self.pump(from_client, to_server, || asked.store(true, SeqCst)),
            self.pump(from_server, to_client, || {
                if asked.swap(false, SeqCst)
                    && self.round_trips.fetch_add(1, SeqCst) + 1 == self.silent_at.load(SeqCst)
                {
                    self.silent.send_replace(true);
                }
            }),
        );
        self.audible().await;
        relayed.map(drop)
    }

    async fn pump(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        count: impl Fn(),
    ) -> io::Result<()> {
        let mut buffer = vec![0; 16 * 1024];
        loop {
            let len = from.read(&mut buffer).await?;
            self.audible().await;
            if len == 0 {
                return to.shutdown().await;
            }
            count();
            // Counting may have started a silence.
            self.audible().await;
            to.write_all(&buffer[..len]).await?;
        }
    }

    async fn audible(&self) {
        let _ = self.silent.subscribe().wait_for(|silent| !silent).await;
    }
}
