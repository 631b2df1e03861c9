// The peers of benches/servers/stalls.rs and in_process.rs.

package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"math/rand"
	"net"
	"runtime"
	"sync"
	"syscall"
	"time"
	"unsafe"
)

// Each request is a number of microseconds to compute for, and is echoed.
func serve() {
	listener := listen()
	for {
		go func(connection net.Conn) {
			request := make([]byte, 4)
			for {
				if _, err := io.ReadFull(connection, request); err != nil {
					return
				}
				const sleeps = 1 << 31
				word := binary.LittleEndian.Uint32(request)
				if length := time.Duration(word&^sleeps) * time.Microsecond; word&sleeps == 0 {
					computeFor(length)
				} else {
					sleepInKernel(length)
				}
				must(connection.Write(request))
			}
		}(must(listener.Accept()))
	}
}

func sleepInKernel(length time.Duration) {
	left := syscall.NsecToTimespec(length.Nanoseconds())
	for syscall.Nanosleep(&left, &left) != nil {
	}
}

func blocking(length time.Duration) {
	const sleepers = 12
	ended, began := make(chan time.Duration, sleepers), time.Now()
	for i := 0; i < sleepers; i++ {
		go func() {
			sleepInKernel(length)
			ended <- time.Since(began)
		}()
	}
	delays, sent := make(chan time.Duration, 10000), 0
	for ; time.Since(began) < length; sent++ {
		due := time.Now()
		go func() { delays <- time.Since(due) }()
		time.Sleep(time.Millisecond)
	}
	fmt.Println(percentile(receive(ended, sleepers), 100), percentile(receive(delays, sent), 90),
		cpuTime(syscall.RUSAGE_SELF))
}

func receive(from chan time.Duration, count int) (all []time.Duration) {
	for len(all) < count {
		all = append(all, <-from)
	}
	return all
}

// The process starts on the server's CPU. The generator moves to its own, and keeps one of two Ps.
func long(perSecond float64, length time.Duration, generatorsCPU int, usual time.Duration, longShare float64) {
	const thisThread = 1
	runtime.GOMAXPROCS(2)
	startThreads()
	runtime.LockOSThread()
	var mask [16]uint64
	mask[generatorsCPU/64] = 1 << (generatorsCPU % 64)
	syscall.RawSyscall(syscall.SYS_SCHED_SETAFFINITY, 0, unsafe.Sizeof(mask), uintptr(unsafe.Pointer(&mask)))

	room := int(2*perSecond*length.Seconds()) + 1000
	latencies, isLong := make([]time.Duration, room), make([]bool, room)
	var requests sync.WaitGroup
	random, sent := rand.New(rand.NewSource(1)), 0
	cpuBefore, began := cpuTime(syscall.RUSAGE_SELF)-cpuTime(thisThread), time.Now()
	for due := time.Duration(0); due < length && sent < room; sent++ {
		for time.Since(began) < due {
		}
		isLong[sent] = random.Float64() < longShare
		requests.Add(1)
		go func(at int, due time.Duration) {
			if isLong[at] {
				computeFor(time.Millisecond)
			} else {
				computeFor(usual)
			}
			latencies[at] = time.Since(began) - due
			requests.Done()
		}(sent, due)
		due += time.Duration(random.ExpFloat64() / perSecond * 1e9)
	}
	requests.Wait()
	took := time.Since(began)
	used := cpuTime(syscall.RUSAGE_SELF) - cpuTime(thisThread) - cpuBefore
	byKind := map[bool][]time.Duration{}
	for at, latency := range latencies[:sent] {
		byKind[isLong[at]] = append(byKind[isLong[at]], latency)
	}
	fmt.Println(percentile(byKind[false], 99), percentile(byKind[true], 50), percentile(byKind[true], 99),
		float64(sent)/took.Seconds(), float64(used)/float64(took), percentile(byKind[false], 50))
}

// startThreads leaves the runtime with idle threads, so that none starts on the generator's CPU.
func startThreads() {
	var threads sync.WaitGroup
	for i := 0; i < 4; i++ {
		threads.Add(1)
		go func() {
			sleepInKernel(5 * time.Millisecond)
			threads.Done()
		}()
	}
	threads.Wait()
}
