// The Go peer of benches/servers/handlers.rs. It is a program of its own because it needs cgo.
package main

/*
#cgo LDFLAGS: -lsqlite3
#include <sqlite3.h>

static sqlite3_stmt *open_table(const char *fill, const char *query) {
	sqlite3 *database;
	sqlite3_stmt *statement = 0;
	sqlite3_open_v2(":memory:", &database, SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, 0);
	sqlite3_exec(database, fill, 0, 0, 0);
	sqlite3_prepare_v2(database, query, -1, &statement, 0);
	return statement;
}

// One call from Go does it all, which is cheaper than any driver.
static const char *read_row(sqlite3_stmt *statement, int id) {
	sqlite3_reset(statement);
	sqlite3_bind_int(statement, 1, id);
	sqlite3_step(statement);
	return (const char *)sqlite3_column_text(statement, 0);
}
*/
import "C"

import (
	"fmt"
	"io"
	"math/rand"
	"net"
	"net/http"
	"os"
	"strconv"
	"syscall"
)

func main() {
	fill, query := C.CString(os.Args[1]), C.CString(os.Args[2])
	rows, _ := strconv.Atoi(os.Args[3])
	idle := make(chan *C.sqlite3_stmt, 1024)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	fmt.Println(listener.Addr())
	panic(http.Serve(listener, http.HandlerFunc(func(reply http.ResponseWriter, request *http.Request) {
		// Otherwise it would guess the type, which hyper does not send.
		reply.Header()["Content-Type"] = nil
		if request.URL.Path == "/block" {
			_ = syscall.Nanosleep(&syscall.Timespec{Nsec: 20e6}, nil)
		}
		var statement *C.sqlite3_stmt
		select {
		case statement = <-idle:
		default:
			statement = C.open_table(fill, query)
		}
		name := C.GoString(C.read_row(statement, C.int(rand.Intn(rows))))
		idle <- statement
		_, _ = io.WriteString(reply, name)
	})))
}
