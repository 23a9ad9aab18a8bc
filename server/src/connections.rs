//! Accepting connections, and closing those that have gone quiet. `axum::serve` has no timer for the latter.

use std::io;
use std::pin::pin;
use std::time::{Duration, Instant};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};

use crate::timeouts::Timeouts;

/// The most that a connection reads ahead, and so the longest header. vLLM's server has the same limit.
const MAX_BUFFER_BYTES: usize = 64 << 10;
/// `accept` mostly fails for lack of files, and would fail again at once.
const ACCEPT_RETRY_TIME: Duration = Duration::from_millis(100);
const TIME_BETWEEN_WARNINGS: Duration = Duration::from_secs(10);

/// Each connection is an open file, and the usual soft limit of 1,024 is below the default `max_requests`.
pub(crate) fn raise_file_limit(max_requests: u32) {
    match rlimit::increase_nofile_limit(u64::MAX) {
        Ok(limit) if limit > max_requests.into() => {}
        Ok(limit) => tracing::warn!(
            "only {limit} files may be open, too few for {max_requests} requests; raise `ulimit -n`, or lower --max-requests"
        ),
        Err(error) => tracing::warn!("cannot raise the limit on open files: {error}"),
    }
}

/// Serves `router` until `stop`, and then until every connection has finished its request.
pub(crate) async fn serve_connections(
    listener: TcpListener,
    router: Router,
    timeouts: Timeouts,
    stop: impl Future<Output = ()>,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(timeouts.header)
        .max_buf_size(MAX_BUFFER_BYTES);
    let connections = GracefulShutdown::new();
    let mut acceptor = Acceptor {
        listener,
        last_warning: None,
    };
    let mut stop = pin!(stop);
    loop {
        let stream = tokio::select! {
            stream = acceptor.next() => stream,
            () = &mut stop => break,
        };
        // This fails only for a connection that is closed already.
        let _ = set_options(&stream, timeouts.unread_response);
        let service = TowerToHyperService::new(router.clone());
        tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(stream), service)));
    }
    drop(acceptor);
    connections.shutdown().await;
}

#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn set_options(stream: &TcpStream, unread_response: Duration) -> io::Result<()> {
    stream.set_nodelay(true)?;
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(stream).set_tcp_user_timeout(Some(unread_response))?;
    Ok(())
}

struct Acceptor {
    listener: TcpListener,
    last_warning: Option<Instant>,
}

impl Acceptor {
    async fn next(&mut self) -> TcpStream {
        loop {
            match self.listener.accept().await {
                Ok((stream, _address)) => return stream,
                // The client has given up while it waited.
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.warn(&error);
                    tokio::time::sleep(ACCEPT_RETRY_TIME).await;
                }
            }
        }
    }

    fn warn(&mut self, error: &io::Error) {
        let is_long_ago = |time: Instant| time.elapsed() >= TIME_BETWEEN_WARNINGS;
        if self.last_warning.is_none_or(is_long_ago) {
            tracing::warn!("cannot accept a connection, so new clients wait: {error}");
            self.last_warning = Some(Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;
    use std::sync::mpsc::channel;

    use axum::body::Body;
    use axum::routing::get;
    use futures_util::stream;
    use tokio::runtime::Runtime;

    use super::*;

    const SHORT: Duration = Duration::from_millis(200);
    /// Only a test that fails waits this long.
    const PATIENCE: Duration = Duration::from_secs(25);

    /// A server that lives as long as the runtime, and a client that has sent it `request`.
    fn send(router: Router, request: &str) -> (Runtime, TcpStream) {
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client.write_all(request.as_bytes()).unwrap();
        let timeouts = Timeouts {
            header: SHORT,
            unread_response: SHORT,
            ..Timeouts::default()
        };
        runtime.spawn(serve_connections(
            listener,
            router,
            timeouts,
            std::future::pending(),
        ));
        (runtime, client)
    }

    #[test]
    fn a_connection_with_no_whole_header_is_closed_but_not_one_that_waits_for_its_answer() {
        let slow = async || {
            tokio::time::sleep(2 * SHORT).await;
            "the answer"
        };
        for (request, is_answered) in [
            ("", false),
            ("GET / HTTP/1.1\r\nHost", false),
            ("GET / HTTP/1.1\r\nHost: a\r\n\r\n", true),
        ] {
            let (_runtime, mut client) = send(Router::new().route("/", get(slow)), request);
            let mut response = String::new();
            client
                .read_to_string(&mut response)
                .expect("the server closes the connection");
            assert_eq!(response.ends_with("the answer"), is_answered, "{request}");
        }
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_response_that_is_never_read_is_dropped() {
        let (sender, bodies) = channel();
        let endless = async move || {
            let (alive, watcher) = channel::<()>();
            sender.send(watcher).unwrap();
            Body::from_stream(stream::repeat_with(move || {
                let _held_by_the_body = &alive;
                io::Result::Ok(vec![0; 1 << 16])
            }))
        };
        let request = "GET / HTTP/1.1\r\nHost: a\r\n\r\n";
        let _connection = send(Router::new().route("/", get(endless)), request);
        let dropped = bodies.recv().unwrap().recv_timeout(PATIENCE);
        assert_eq!(
            dropped,
            Err(std::sync::mpsc::RecvTimeoutError::Disconnected)
        );
    }
}
