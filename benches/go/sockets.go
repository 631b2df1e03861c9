// The peers of benches/net/servers.rs.

package main

import (
	"fmt"
	"net"
	"net/http"
)

func listen() net.Listener {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println(listener.Addr())
	return listener
}

func serveSockets(mode string) {
	listener, hello := listen(), []byte("hello\n")
	if mode == "net/http" {
		panic(http.Serve(listener, http.HandlerFunc(func(reply http.ResponseWriter, _ *http.Request) {
			// Otherwise it would guess the type, which hyper does not send.
			reply.Header()["Content-Type"] = nil
			_, _ = reply.Write(hello)
		})))
	}
	for {
		go converse(must(listener.Accept()), mode == "echo")
	}
}

var fixedReply = []byte("HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nhello\n")

// A failed write shows in the next read.
func converse(connection net.Conn, isEcho bool) {
	defer connection.Close()
	buffer, last := make([]byte, 512), uint32(0)
	for {
		count, err := connection.Read(buffer)
		if err != nil {
			return
		} else if isEcho {
			_, _ = connection.Write(buffer[:count])
			continue
		}
		for _, next := range buffer[:count] {
			if last = last<<8 | uint32(next); last == 0x0d0a0d0a {
				_, _ = connection.Write(fixedReply)
			}
		}
	}
}
