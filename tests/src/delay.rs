//! A loopback TCP proxy that puts a server at a distance.
//!
//! It runs on plain threads, since tokio's timers count in whole milliseconds.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    num::NonZero,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

/// Makes each round trip to one loopback port longer. Dropped, it accepts no more connections.
#[derive(Debug)]
pub struct Delay {
    listener: Arc<TcpListener>,
}

impl Delay {
    /// Adds `round_trip` in all: it first measures what relaying costs here, and waits that much less.
    pub fn start(upstream: u16, round_trip: Duration) -> Self {
        let echo = Self::listen(|client| io::copy(&mut &client, &mut &client).map(drop));
        let trial = Self::waiting(echo.port(), round_trip);
        let time = |port| median_round_trip(port).expect("the echo answers");
        let overhead = time(trial.port()).saturating_sub(time(echo.port()) + round_trip);
        Self::waiting(upstream, round_trip.saturating_sub(overhead))
    }

    /// The port to connect to.
    pub fn port(&self) -> u16 {
        self.listener.local_addr().expect("it is bound").port()
    }

    fn waiting(upstream: u16, wait: Duration) -> Self {
        Self::listen(move |client| relay(&client, &connect(upstream)?, wait))
    }

    fn listen(serve: impl Fn(TcpStream) -> io::Result<()> + Copy + Send + 'static) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
        let listener = Arc::new(listener.expect("a loopback port is free"));
        let accepting = Arc::clone(&listener);
        thread::spawn(move || {
            for client in accepting.incoming().map_while(Result::ok) {
                thread::spawn(move || client.set_nodelay(true).and_then(|()| serve(client)));
            }
        });
        Self { listener }
    }
}

impl Drop for Delay {
    fn drop(&mut self) {
        // This makes the blocked `accept` fail.
        let _ = rustix::net::shutdown(&*self.listener, rustix::net::Shutdown::Read);
    }
}

/// Holds each request back for `wait`, and passes answers on at once.
fn relay(mut client: &TcpStream, mut server: &TcpStream, wait: Duration) -> io::Result<()> {
    let (send, in_flight) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::scope(|threads| {
        threads.spawn(move || {
            let _ = io::copy(&mut server, &mut client);
            client.shutdown(Shutdown::Both)
        });
        threads.spawn(move || {
            // By default the kernel may oversleep by 50 µs.
            rustix::thread::set_current_timer_slack(NonZero::new(1))?;
            let _ = in_flight.iter().try_for_each(|(due, bytes)| {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                server.write_all(&bytes)
            });
            server.shutdown(Shutdown::Both)
        });
        let (send, mut buffer) = (send, vec![0; 64 * 1024]);
        while let len @ 1.. = client.read(&mut buffer)? {
            let request = (Instant::now() + wait, buffer[..len].to_vec());
            send.send(request).map_err(io::Error::other)?;
        }
        Ok(())
    })
}

fn connect(port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

fn median_round_trip(port: u16) -> io::Result<Duration> {
    let mut stream = connect(port)?;
    let mut times = [Duration::ZERO; 101];
    for time in &mut times {
        let start = Instant::now();
        stream.write_all(&[0])?;
        stream.read_exact(&mut [0])?;
        *time = start.elapsed();
    }
    times.sort();
    Ok(times[50])
}
