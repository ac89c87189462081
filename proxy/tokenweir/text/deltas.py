from tokenweir.apis.deltas import Piece as Piece
from tokenweir.apis.shapes import read_event as read_event
