//! A TCP relay to a broker, with which a test cuts one process off, puts it far away or alters what it sends.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub struct Relay {
    pub url: String,
    broker: Arc<Mutex<String>>,
    /// Both ends of each connection, or `None` while the relay is cut.
    sockets: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Relay {
    pub fn to(url: &str) -> Self {
        Self::with_delay(url, Duration::ZERO)
    }

    /// Holds back whatever the broker sends for this long.
    pub fn with_delay(url: &str, delay: Duration) -> Self {
        Self::start(url, delay, |_| ())
    }

    /// `alter_sent` may change the bytes on their way to the broker.
    pub fn start(url: &str, delay: Duration, alter_sent: fn(&mut [u8])) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self {
            url: format!("nats://{}", listener.local_addr().unwrap()),
            broker: Arc::default(),
            sockets: Arc::new(Mutex::new(Some(Vec::new()))),
        };
        relay.lead_to(url);
        let (broker, sockets) = (relay.broker.clone(), relay.sockets.clone());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut sockets = sockets.lock().unwrap();
                let Some(sockets) = sockets.as_mut() else { continue };
                let Ok(server) = TcpStream::connect(&*broker.lock().unwrap()) else { continue };
                copy_in_background(&client, &server, Duration::ZERO, alter_sent);
                copy_in_background(&server, &client, delay, |_| ());
                sockets.extend([client, server]);
            }
        });
        relay
    }

    /// Sets the broker for new connections.
    pub fn lead_to(&self, url: &str) {
        *self.broker.lock().unwrap() = url.trim_start_matches("nats://").to_owned();
    }

    /// Closes every connection, and each new one until [`Self::mend`].
    pub fn cut(&self) {
        for socket in self.sockets.lock().unwrap().take().unwrap() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub fn mend(&self) {
        *self.sockets.lock().unwrap() = Some(Vec::new());
    }
}

fn copy_in_background(from: &TcpStream, to: &TcpStream, delay: Duration, alter: fn(&mut [u8])) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            std::thread::sleep(delay);
            alter(&mut buffer[..count]);
            if to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
