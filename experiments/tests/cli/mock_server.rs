//! An HTTP server on the loopback that writes whatever a test wants, also what no library would.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub(super) method: String,
    pub(super) path: String,
    /// By their names in lower case.
    pub(super) headers: HashMap<String, String>,
    pub(super) body: Vec<u8>,
}

pub(super) struct Response {
    status: u16,
    headers: Vec<(&'static str, String)>,
    pub(super) body: Vec<u8>,
    pub(super) delivery: Delivery,
}

#[derive(Clone, Copy)]
pub(super) enum Delivery {
    Whole,
    /// Not even the headers come.
    Never,
    /// The connection is closed after so many bytes of the body.
    CutAfter(usize),
    /// It stays open after them, until the client hangs up.
    StalledAfter(usize),
}

impl Response {
    pub(super) fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status,
            headers: Vec::new(),
            body: body.into(),
            delivery: Delivery::Whole,
        }
    }

    pub(super) fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    fn head(&self) -> String {
        let mut head = format!("HTTP/1.1 {} Mock\r\nconnection: close\r\n", self.status);
        for (name, value) in &self.headers {
            head += &format!("{name}: {value}\r\n");
        }
        head + &format!("content-length: {}\r\n\r\n", self.body.len())
    }

    fn send(&self, has_body: bool, mut stream: &TcpStream) -> io::Result<()> {
        let body = if has_body { &self.body[..] } else { &[] };
        let len = match self.delivery {
            Delivery::Never => return wait_for_hang_up(stream),
            Delivery::Whole => body.len(),
            Delivery::CutAfter(len) | Delivery::StalledAfter(len) => len.min(body.len()),
        };
        stream.write_all(&[self.head().as_bytes(), &body[..len]].concat())?;
        if let Delivery::StalledAfter(_) = self.delivery {
            wait_for_hang_up(stream)?;
        }
        Ok(())
    }
}

fn wait_for_hang_up(mut stream: &TcpStream) -> io::Result<()> {
    io::copy(&mut stream, &mut io::sink()).map(drop)
}

/// Answers until the tests end. Returns its URL.
pub(super) fn start(answer: impl Fn(&Request) -> Response + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let answer = Arc::new(answer);
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let answer = answer.clone();
            thread::spawn(move || {
                let request = read_request(&stream)?;
                answer(&request)
                    .send(request.method != "HEAD", &stream)
                    .ok()
            });
        }
    });
    url
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(stream);
    let mut lines = reader.by_ref().lines().map_while(Result::ok);
    let first = lines.next()?;
    let (method, rest) = first.split_once(' ')?;
    let (path, _version) = rest.split_once(' ')?;
    let mut headers = HashMap::new();
    for line in lines.take_while(|line| !line.is_empty()) {
        let (name, value) = line.split_once(": ")?;
        headers.insert(name.to_lowercase(), value.to_owned());
    }
    let length = headers.get("content-length").map(|text| text.parse());
    let mut body = vec![0; length.unwrap_or(Ok(0)).ok()?];
    reader.read_exact(&mut body).ok()?;
    Some(Request {
        method: method.into(),
        path: path.into(),
        headers,
        body,
    })
}
